"""What the engine and the planner need from a task: its objective, and helpers that build batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from orchestrator.data.examples import Example, Examples, Sizes
from orchestrator.models.network import Network
from orchestrator.models.packed import PackedRow

ROW = "packed row"
"""The key, in a packed batch, of its `PackedRow`."""

Batch = dict[str, Any]
"""Tensors by name, and nothing else but a packed row."""


Compute = Callable[[Network, Batch], torch.Tensor]
"""Gives a row of numbers for each example of a micro-batch: [examples, width]."""

View = Callable[[Examples, Sequence[int]], list[Example]]
"""Makes up an example in the place of each of these. None may be longer than the longest of the set."""


class WholeBatch(Protocol):
    """A step's global batch, or a whole evaluation set."""

    def column(self, name: str) -> np.ndarray:
        """Returns the examples' rows of an array that `add_column` has made."""

    def compute(self, compute: Compute, view: View | None = None) -> np.ndarray:
        """Returns a row for each example. All workers compute them together, without gradients or dropout."""


class ReferenceModel(Protocol):
    """The weights that training starts from, with the examples that the run will see."""

    def add_column(self, name: str, compute: Compute, width: int, view: View | None = None) -> None:
        """Gives each example its row of `compute`, which returns [examples, width], as the array `name`.

        The rows are computed once, on all workers together, and are kept in the cache for later starts.
        """


class Objective(ABC):
    def before_training(self, reference: ReferenceModel) -> None:
        """Runs on every rank before the first step, and before a checkpoint is restored.

        A task that uses `reference` sets `needs_reference` in its entry, so that `eval` loads those weights too.
        """
        return

    def before_batch(self, batch: WholeBatch) -> None:
        """Runs on every rank before the losses of a batch, to find a term that is defined over all of it."""
        return

    def weight(self, sizes: Sizes, indices: Sequence[int]) -> int:
        """Returns what the loss sum of these examples is divided by."""
        return int(sizes.weight[indices].sum())

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Batch:
        """Returns a micro-batch, as tensors on the CPU."""

    @abstractmethod
    def loss_sum(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns the sum, and never the mean, as the loop divides by the weight of the global batch."""

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the loss sum and, if the task has scores, an outcome for each example: [examples, numbers]."""
        return self.loss_sum(network, batch), None

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        """Returns the scores of an evaluation from all its outcomes, [examples, numbers]."""
        return {}

    def prompt_and_answer(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens that the model is given, and those that it should write. For tasks that write text."""
        raise NotImplementedError

    def predict(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns what `predict` reports, as [examples, outputs]. For tasks that write no text."""
        raise NotImplementedError


class PerExample(Objective):
    """An objective in which every example counts the same, and has an outcome."""

    def weight(self, sizes: Sizes, indices: Sequence[int]) -> int:
        return len(indices)

    @abstractmethod
    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]: ...

    def loss_sum(self, network: Network, batch: Batch) -> torch.Tensor:
        return self.assess(network, batch)[0]


class Labelling(PerExample):
    """An objective that picks one of a few labels or choices. An outcome is (right index, predicted index)."""

    @abstractmethod
    def logits(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns [examples, labels], in fp32."""

    @abstractmethod
    def wording(self, example: Example) -> tuple[np.ndarray, Sequence[str | np.ndarray]]:
        """Returns the tokens that the model is given, and each label as text or as tokens."""

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        return {"accuracy": float(np.mean(outcomes[:, 0] == outcomes[:, 1]))}

    def predict(self, network: Network, batch: Batch) -> torch.Tensor:
        return self.logits(network, batch).softmax(dim=1)


def ranking_scores(margins: np.ndarray) -> dict[str, Any]:
    """Takes each pair's reward margin. A tie, as before training, counts half."""
    return {"accuracy": float(np.mean(np.sign(margins) + 1) / 2), "reward_margin": float(margins.mean())}


def labels_of(examples: Sequence[Example]) -> torch.Tensor:
    return torch.tensor([int(example["label"]) for example in examples])


def padded(rows: Sequence[np.ndarray], side: str = "right", filling: int = 0) -> torch.Tensor:
    """Returns [rows, longest]. Which token pads is mostly of no account, as masks come from lengths."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=filling, padding_side=side)


def padded_inputs(rows: Sequence[np.ndarray], side: str = "right", filling: int = 0) -> Batch:
    masks = [np.ones_like(row) for row in rows]
    return {"input_ids": padded(rows, side, filling), "attention_mask": padded(masks, side)}


def end_to_end(rows: Sequence[np.ndarray]) -> torch.Tensor:
    """Returns [1, tokens of all rows]."""
    return torch.tensor(np.concatenate(rows), dtype=torch.long)[None]


def packed(sequences: Sequence[np.ndarray], read: np.ndarray | None = None) -> Batch:
    """`read` are the indices, among all their tokens, of those whose hidden states are needed; by default all."""
    return {ROW: PackedRow.of(sequences, read)}


def as_hardest_tree(batch: Batch, budget: int, longest_example: int) -> Batch:
    """Gives a packed batch the tree that needs most memory. An example over the budget would run alone."""
    return batch | {ROW: batch[ROW].as_hardest_tree(max(budget, longest_example))}


def true_positions(mask: torch.Tensor) -> torch.Tensor:
    """Returns the indices at which the flattened mask is true. They are found on the CPU, so that no GPU waits."""
    return mask.flatten().nonzero().flatten()
