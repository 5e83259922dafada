"""Waiting for free disk space at the end of training, where failing at once would lose steps."""

import shutil
import time
from collections.abc import Callable

from orchestrator.engine.step import TrainStep
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.units import format_bytes, format_seconds
from orchestrator.storage.location import Location

_LONGEST_WAIT_SECONDS = 3600
_POLLS = 200


def lacks_space(train_step: TrainStep, folder: Location) -> bool:
    """Tells whether the trained weights would not fit into a local folder. All ranks call it, and get one answer."""
    is_short = False
    if folder.is_local and folder.exists():
        is_short = shutil.disk_usage(folder.local_path).free < _model_bytes(train_step)
    return bool(train_step.ranks.largest(is_short))


def wait_for_space(
    train_step: TrainStep, folder: Location, trained_seconds: float, stop_requested: Callable[[], bool], emit: Listener
) -> None:
    """Waits no longer than it would take to train again, or until someone asks to stop."""
    seconds = min(trained_seconds, _LONGEST_WAIT_SECONDS)
    message = (
        f"{folder} has no room for the model, and the last steps have no checkpoint. Free "
        f"{format_bytes(_model_bytes(train_step))} or more within {format_seconds(seconds)}, or they are lost."
    )
    emit(Notice(message=message, warning=True))
    for _ in range(_POLLS):
        if train_step.ranks.largest(stop_requested()) or not lacks_space(train_step, folder):
            return
        time.sleep(seconds / _POLLS)


def _model_bytes(train_step: TrainStep) -> int:
    backend = train_step.backend
    return sum(backend.whole(weight).nbytes for weight in backend.network.trainable().values())
