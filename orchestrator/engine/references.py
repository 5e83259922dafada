"""DPO's reference: the log-probabilities of the answers under the weights that training starts from.

They are computed once and kept in the cache, so no second model is ever in memory.
"""

import io
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from orchestrator.data.examples import Examples
from orchestrator.engine.evaluation import evaluating
from orchestrator.engine.step import TrainStep
from orchestrator.spec.events import Listener, Notice, Phase
from orchestrator.storage.location import Location
from orchestrator.storage.retry import describe
from orchestrator.tasks.dpo import REFERENCE, Dpo

_EXAMPLES_AT_ONCE = 64  # for each worker
_STORE_EVERY_SECONDS = 300


def add_references(
    train_step: TrainStep, examples: Examples, needed: Sequence[int], file: Location | None, emit: Listener
) -> None:
    """The network must still have its first weights. Examples that no step will see are left out."""
    task, ranks = train_step.task, train_step.ranks
    assert isinstance(task, Dpo)
    known = ranks.gather_objects(_stored(file, len(examples)) if ranks.rank == 0 else None)[0]
    assert known is not None
    examples.columns[REFERENCE] = known
    missing, stored_at = np.asarray(needed)[np.isnan(known[needed, 0])].tolist(), time.monotonic()
    for start in range(0, len(missing), at_once := _EXAMPLES_AT_ONCE * ranks.size):
        emit(Phase(title="Scoring the answers with the reference model", done=start, total=len(missing)))
        with evaluating(train_step.backend.network):
            results = train_step.results(task.log_probabilities, missing[start : start + at_once], examples)
            own = [(indices, scores.cpu().numpy()) for indices, scores in results]
        for indices, scores in (part for share in ranks.gather_objects(own) for part in share):
            known[indices] = scores
        is_due = start + at_once >= len(missing) or time.monotonic() - stored_at > _STORE_EVERY_SECONDS
        if file and is_due and ranks.rank == 0:
            _store(known, file, emit)
            stored_at = time.monotonic()


def _stored(file: Location | None, examples: int) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):
        if file and (known := np.load(io.BytesIO(file.read()), allow_pickle=False)).shape == (examples, 2):
            return known
    return np.full((examples, 2), np.nan, np.float32)


def _store(known: np.ndarray, file: Location, emit: Listener) -> None:
    np.save(content := io.BytesIO(), known)
    try:
        file.write(content.getvalue())
    except OSError as error:
        emit(Notice(message=f"Cannot write {file} ({describe(error)}). A restart computes it anew.", warning=True))
