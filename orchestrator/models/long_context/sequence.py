"""`plan.sequence_parallel`: a group of workers shares each packed row, as in DeepSpeed's Ulysses.

Each worker runs the layers on its own part of the tokens. For attention they exchange those for all tokens of some
heads, so our usual attention applies, with its packing, windows and sinks. What follows the model, such as a task's
loss, is the same on every worker of the group. The backward pass of each exchange sums over the group, so each worker's
loss counts for one part in `size`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from orchestrator.models.attention import Attend, AttentionOptions
from orchestrator.models.packed import Packed


@dataclass(frozen=True)
class SequenceGroup:
    size: int = 1
    rank: int = 0
    process_group: Any = None
    """Without one nothing is sent, which serves the planner's traces."""

    def padded(self, lengths: Tensor) -> Tensor:
        """Adds one more example to those of a row, if its tokens would not divide among the workers."""
        missing = -int(lengths.sum()) % self.size
        return functional.pad(lengths, (0, 1), value=missing) if missing else lengths

    def own_part(self, row: Tensor, filling: int = 0) -> Tensor:
        """Takes [1, tokens], and gives this worker's tokens."""
        if self.size == 1:
            return row
        row = functional.pad(row, (0, -row.shape[1] % self.size), value=filling)
        return row.chunk(self.size, dim=1)[self.rank]

    def own_positions(self, positions: Tensor, own_tokens: int) -> tuple[Tensor, Tensor]:
        """Of some positions in the whole row, gives the indices of those in this worker's part, and their places."""
        places = positions - self.rank * own_tokens
        indices = ((places >= 0) & (places < own_tokens)).nonzero().flatten()
        return indices, places[indices]

    def summed(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor, self.process_group) if self.size > 1 else tensor

    def joined(self, own: Tensor) -> Tensor:
        """Takes this worker's [1, tokens, features], and gives the whole row's, with any padding."""
        before = self.rank * own.shape[1]
        after = (self.size - 1) * own.shape[1] - before
        return self.summed(functional.pad(own, (0, 0, before, after)))

    def attend(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
    ) -> Tensor:
        """Takes this worker's tokens as [1, heads, tokens, width], and gives them as [1, tokens, heads, width]."""
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(self.size)[self.rank])
        query, key, value = map(self._all_tokens_of_own_heads, (query, key, value))
        outputs = attend(query, key, value, packed, options)
        by_worker = outputs[0].unflatten(0, (self.size, -1)).contiguous()  # [workers, tokens, own heads, width]
        return _Exchange.apply(by_worker, self.process_group).transpose(0, 1).flatten(1, 2)[None]

    def _all_tokens_of_own_heads(self, tensor: Tensor) -> Tensor:
        by_token = tensor[0].transpose(0, 1)  # [tokens, heads, width]
        copies = self.size // math.gcd(self.size, by_token.shape[1])
        if copies > 1:  # under grouped-query attention, several workers need the same keys and values
            by_token = by_token.repeat_interleave(copies, dim=1)
        by_worker = by_token.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()
        return _Exchange.apply(by_worker, self.process_group).flatten(0, 1).transpose(0, 1)[None]


class _Exchange(torch.autograd.Function):
    """All-to-all over [workers, ...]: each worker is sent its slice. The same exchange takes gradients back."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, process_group: Any) -> Tensor:
        context.process_group = process_group
        received = torch.empty_like(tensor)
        if process_group:
            distributed.all_to_all_single(received, tensor, group=process_group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.forward(context, gradient.contiguous(), context.process_group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, process_group: Any) -> Tensor:
        context.process_group = process_group
        total = tensor.clone(memory_format=torch.contiguous_format)
        if process_group:
            distributed.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.forward(context, gradient, context.process_group), None
