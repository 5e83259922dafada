"""Sorting a layer's tokens by the experts that they chose.

A *row* is one token on its way through one expert, so there are tokens × top-k rows. Their number does not depend on
the router's choices, and so neither does the size of any tensor that holds them.
"""

from functools import cached_property

import torch
from torch.nn import functional

Tensor = torch.Tensor


class Groups:
    """Consecutive ranges of rows, of which each is multiplied by a matrix of its own. A range may be empty."""

    def __init__(self, ends: Tensor) -> None:
        self.ends = ends
        """[groups], in int32 on the device: the row after each group's last."""

    def __len__(self) -> int:
        return len(self.ends)

    @cached_property
    def bounds(self) -> list[int]:
        """Zero, and then the ends. Reading them waits for the device."""
        return [0, *self.ends.tolist()]

    def joined(self, size: int) -> "Groups":
        """Makes one group of each `size` neighbouring ones."""
        if size == 1:
            return self
        return Groups(self.ends[size - 1 :: size].contiguous())

    def part(self, start: int, stop: int) -> tuple[slice, "Groups"]:
        """Returns the rows of the groups from `start` to before `stop`, and those groups counted from there."""
        bounds = self.bounds[start : stop + 1]
        part = Groups(self.ends[start:stop] - bounds[0])
        part.bounds = [bound - bounds[0] for bound in bounds]
        return slice(bounds[0], bounds[-1]), part


class Routing:
    """Where each token's rows are, once they are sorted by expert."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices` is [tokens, top-k], and holds the numbers of the experts that each token goes to."""
        self.expert_of_row, self._choice_of_row = choices.flatten().sort(stable=True)
        self._token_of_row = self._choice_of_row // choices.shape[1]
        rows = torch.arange(choices.numel(), device=choices.device)
        self._rows_of_token = torch.empty_like(rows).index_copy_(0, self._choice_of_row, rows).view(choices.shape)
        self.groups = self._groups(experts)

    def _groups(self, experts: int) -> Groups:
        numbers = torch.arange(experts, device=self.expert_of_row.device)
        return Groups(torch.searchsorted(self.expert_of_row, numbers, right=True, out_int32=True))

    def dispatch(self, of_tokens: Tensor) -> Tensor:
        """Copies each of [tokens, features] to its rows, and returns [rows, features]."""
        return of_tokens.index_select(0, self._token_of_row)

    def combine(self, of_rows: Tensor) -> Tensor:
        """Sums each token's rows, and returns [tokens, features]. Unlike `index_add_`, it does so in a fixed order."""
        return functional.embedding_bag(self._rows_of_token, of_rows, mode="sum")

    def weights_of_rows(self, weights: Tensor) -> Tensor:
        """Turns the router's [tokens, top-k] weights into [rows, 1]."""
        return weights.flatten().index_select(0, self._choice_of_row)[:, None]


class WorstRouting(Routing):
    """What the planner traces, whatever the router chose: no routing takes more memory or time.

    Every expert gets a row, so all are read and dequantized. The first gets all other rows, so the product over the
    experts that are dequantized together is as large as it can be.
    """

    def _groups(self, experts: int) -> Groups:
        rows = len(self.expert_of_row)
        spare_rows = max(0, rows - experts)
        ends = [min(rows, spare_rows + expert + 1) for expert in range(experts)]
        return Groups(torch.tensor(ends, dtype=torch.int32))
