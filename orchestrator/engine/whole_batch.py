"""Some examples that all ranks go through together, outside the passes that train."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.examples import ExampleList, Examples
from orchestrator.engine.step import TrainStep, evaluating
from orchestrator.tasks.base import Compute, View

_EXAMPLES_AT_ONCE = 64  # for each worker


@dataclass(frozen=True)
class SharedBatch:
    """Serves `Objective.before_batch`, and the reference model."""

    train_step: TrainStep
    examples: Examples
    indices: Sequence[int]

    def column(self, name: str) -> np.ndarray:
        if name not in self.examples.columns:  # a trial of a plan scores no reference
            return np.zeros((len(self.indices), 1), np.float32)
        return self.examples.columns[name][self.indices]

    def parts(self) -> list["SharedBatch"]:
        """Cuts it into parts that are small enough to hold, and large enough to keep all ranks busy."""
        size = _EXAMPLES_AT_ONCE * self.train_step.ranks.size
        starts = range(0, len(self.indices), size)
        return [SharedBatch(self.train_step, self.examples, self.indices[start : start + size]) for start in starts]

    def compute(self, compute: Compute, view: View | None = None) -> np.ndarray:
        """Every rank computes some of the rows, and gets them all, in the order of `indices`."""
        with evaluating(self.train_step.backend.network):
            return np.concatenate([part._rows(compute, view) for part in self.parts()])

    def _rows(self, compute: Compute, view: View | None) -> np.ndarray:
        examples: Examples | ExampleList = self.examples
        indices = self.indices
        if view:
            examples = ExampleList(view(self.examples, indices))
            indices = range(len(examples))
        own = [(found, rows.cpu().numpy()) for found, rows in self.train_step.results(compute, indices, examples)]
        by_index: dict[int, np.ndarray] = {}
        for share in self.train_step.ranks.gather_objects(own):
            for found, rows in share:
                by_index.update(zip(found, rows, strict=True))
        return np.array([by_index[index] for index in indices])
