"""A job about to be run, after every check that needs no heavy import."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from orchestrator.cluster.packages import require_installed
from orchestrator.runtime.checkpoint_choice import find_origin
from orchestrator.runtime.identity import inherit, refuse_other_job
from orchestrator.runtime.inheritance import with_inherited
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener
from orchestrator.spec.job import Job
from orchestrator.spec.paths import refuse_if_vanishing
from orchestrator.spec.secrets import values_of
from orchestrator.spec.units import parse_seconds
from orchestrator.spec.validity import why_invalid
from orchestrator.storage.location import require_bucket
from orchestrator.storage.run_folder import Origin, RunFolder
from orchestrator.tasks.prepare import preflight

Follow = Callable[[Job, Listener], AbstractContextManager[list[Listener]]]
"""Gives further listeners to a run that has begun. It is left once the run's end is recorded."""


def unfollowed(_job: Job, _emit: Listener) -> AbstractContextManager[list[Listener]]:
    return nullcontext([])


@dataclass(frozen=True)
class Request:
    job: Job
    folder: RunFolder
    origin: Origin | None
    address: str | None
    use_ray: bool
    tune_seconds: float | None = None
    profile: bool = False
    follow: Follow = unfollowed


def checked_request(
    job: Job, address: str | None, use_ray: bool, from_run: str | None, tune_budget: str | None = None
) -> Request:
    if tune_budget is not None and not use_ray:
        raise JobError("tuning needs Ray, so a run without Ray cannot tune. Run 'orchestrator tune' first.")
    tune_seconds = None if tune_budget is None else checked_budget(tune_budget)
    if address and not use_ray:
        raise JobError("an address names a Ray cluster, which a run without Ray cannot use. Give only one of the two.")
    reason = why_invalid(job, job.plan)
    if reason:
        raise JobError(reason)
    require_surroundings(job)
    job = job.with_defaults()
    folder = RunFolder(job.output.path)
    folder.refuse_if_foreign()
    identity = folder.identity() if folder.has_trained() else None
    origin = identity.origin if identity else None
    if from_run:
        origin = find_origin(from_run, folder)
    job = with_inherited(job, origin)
    preflight(job)
    if identity:
        job = inherit(job, folder.job())
        if job.data.max_length is None:  # a run keeps the length that it began with
            data = job.data.model_copy(update={"max_length": folder.job().data.max_length})
            job = job.model_copy(update={"data": data})
        refuse_other_job(job, folder)
    elif origin:
        job = inherit(job, RunFolder(origin.run).job(), is_other_run=True)
    return Request(job, folder, origin, address, use_ray, tune_seconds)


def require_surroundings(job: Job) -> None:
    """Refuses a job that needs a variable, package, tracker or bucket which is not to be had here."""
    refuse_if_vanishing(job.output.path, "output.path")
    values_of(job.resources.env)
    require_installed(job.resources.pip)
    for tracker in job.output.trackers:
        tracker.require_usable(job.output.path)
    for key, path in (("output.path", job.output.path), ("output.cache", job.output.cache)):
        if path:
            require_bucket(path, key)


def checked_budget(budget: str) -> float:
    try:
        seconds = parse_seconds(str(budget))
    except ValueError as error:
        raise JobError(f"the budget for tuning: {error}.") from None
    if not seconds:
        raise JobError("the budget for tuning is no time at all. Give one such as 15m.")
    return seconds
