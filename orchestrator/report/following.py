"""Attaches the trackers to a run while it trains, and writes `report.html` however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.report.page.render import render
from orchestrator.report.trackers.feed import Feed
from orchestrator.spec.errors import OrchestratorError, first_words
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job
from orchestrator.storage.location import Location
from orchestrator.storage.run import Run
from orchestrator.storage.run_folder import REPORT_FILE, RunFolder
from orchestrator.storage.sweep import Sweep


@contextmanager
def following(job: Job, emit: Listener) -> Iterator[list[Listener]]:
    """Yields a listener for each of the job's trackers."""
    folder = RunFolder(job.output.path)
    feeds = [Feed(spec, job, folder, emit) for spec in job.output.trackers]
    try:
        yield [*feeds]
    finally:
        status = "failed"
        with suppress(OSError, OrchestratorError):
            status = folder.summary().status
        for feed in feeds:
            feed.finish(status)
        write_own_report(Run, job.output.path, emit)


def write_own_report(kind: type[Run | Sweep], path: str, emit: Listener) -> None:
    try:
        (Location(path) / REPORT_FILE).write(render([kind(path)]))
    except Exception as error:  # the run's own outcome matters more
        emit(Notice(message=f"{REPORT_FILE} was not written ({first_words(error)}).", warning=True))
