"""`run --profile`: a torch profiler trace of a few steps, from each worker."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import profiler

from orchestrator.spec.events import Listener, Notice
from orchestrator.storage.location import Location

_TRACED_STEPS = 3


@contextmanager
def profiling(file: Location | None, steps_left: int, emit: Listener) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. The first step is left out of the trace, if there are more."""
    if file is None or not steps_left:
        if file:
            emit(Notice(message="No step is left to profile.", warning=True))
        yield lambda: None
        return
    warm_up = 1 if steps_left > 1 else 0
    schedule = profiler.schedule(wait=0, warmup=warm_up, active=min(_TRACED_STEPS, steps_left - warm_up), repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=partial(_store, file, emit)) as tracer:
        yield tracer.step


def _store(file: Location, emit: Listener, tracer: profiler.profile) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        local = str(Path(scratch, "trace.json.gz"))
        tracer.export_chrome_trace(local)
        file.copy_from(Location(local))
    tracer.profiler = None  # it holds every event
    emit(Notice(message=f"The profile is in {file}. Open it in Perfetto or chrome://tracing."))
