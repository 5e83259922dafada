"""The reference model of a task such as DPO: what the weights that training starts from make of each example.

That is computed once and kept in the cache, so no second model is ever in memory.
"""

import io
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.data.examples import Examples
from orchestrator.engine.step import TrainStep
from orchestrator.engine.whole_batch import SharedBatch
from orchestrator.spec.events import Listener, Notice, Phase
from orchestrator.storage.location import Location
from orchestrator.storage.retry import describe
from orchestrator.tasks.base import Compute, View

_STORE_EVERY_SECONDS = 300


class ScoredSet(NamedTuple):
    examples: Examples
    needed: Sequence[int]
    """The examples that will be used. The others are not scored."""
    cache: Location | None = None
    key: str = ""
    """Names these examples and the starting weights in the cache."""


@dataclass(frozen=True)
class Reference:
    """Serves `Objective.before_training`. The network must still have its starting weights."""

    train_step: TrainStep
    sets: Sequence[ScoredSet]
    emit: Listener

    def add_column(self, name: str, compute: Compute, width: int, view: View | None = None) -> None:
        """Gives each example its row of `compute`, which returns [examples, width], as the array `name`."""
        ranks = self.train_step.ranks
        for examples, needed, cache, key in self.sets:
            file = None
            if cache and ranks.rank == 0:
                file = cache / f"{key}.{name}.npy"
            shape = (len(examples), width)
            stored = ranks.gather_objects(_stored(file, shape))[0]
            column = np.full(shape, np.nan, np.float32) if stored is None else stored
            examples.columns[name] = column
            missing = np.asarray(needed)[np.isnan(column[needed, 0])].tolist()
            self._fill(column, SharedBatch(self.train_step, examples, missing), compute, view, file)

    def _fill(
        self, column: np.ndarray, missing: SharedBatch, compute: Compute, view: View | None, file: Location | None
    ) -> None:
        done, total = 0, len(missing.indices)
        stored_at = time.monotonic()
        for part in missing.parts():
            self.emit(Phase(title="Scoring the answers with the reference model", done=done, total=total))
            column[part.indices] = part.compute(compute, view)
            done += len(part.indices)
            if file and (done == total or time.monotonic() - stored_at > _STORE_EVERY_SECONDS):
                _store(column, file, self.emit)
                stored_at = time.monotonic()


def _stored(file: Location | None, shape: tuple[int, int]) -> np.ndarray | None:
    """Reads what an earlier start has computed. Rows that it did not get to are NaN."""
    if file is None:
        return None
    with suppress(OSError, ValueError, EOFError):
        column = np.load(io.BytesIO(file.read()), allow_pickle=False)
        if column.shape == shape:
            return column
    return None


def _store(column: np.ndarray, file: Location, emit: Listener) -> None:
    content = io.BytesIO()
    np.save(content, column)
    try:
        file.write(content.getvalue())
    except OSError as error:
        emit(Notice(message=f"Cannot write {file} ({describe(error)}). A restart computes it anew.", warning=True))
