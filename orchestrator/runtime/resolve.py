"""Turns the job that a user wrote into a `ResolvedJob`. `run`, `tune`, `sweep` and `plan` all start here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.data.encoding import ChunkMap, in_this_process
from orchestrator.data.examples import Sizes
from orchestrator.data.resolved import ResolvedJob
from orchestrator.models.config import load_config, pinned_revision
from orchestrator.planner.precision import settle_precision
from orchestrator.runtime.identity import with_settled
from orchestrator.spec.errors import about_the_teacher
from orchestrator.spec.events import Event, Listener, Notice
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.tasks.prepare import Prepared, prepare_for_training, with_keys_from_data


def resolve(
    job: Job,
    find_hardware: Callable[[], Hardware],
    emit: Listener,
    chunk_map: ChunkMap = in_this_process,
    trained_on: str | None = None,
) -> tuple[ResolvedJob, Prepared]:
    """Writes out the defaults, pins the model's revision, finds the labels, encodes the data and settles the precision.

    Args:
        find_hardware: Gives the workers' hardware. It is called last, as it may start machines, and bad data is
            refused before any is held.
        chunk_map: Says where chunks of rows are encoded.
        trained_on: The digest of the training data of a stored run that this job resumes.

    Returns:
        The resolved job, and its data with all that `check` would tell about it.
    """
    label_notices: list[Notice] = []
    job = with_pinned_revision(job.with_defaults())
    job = with_keys_from_data(job, noting(label_notices, emit))
    job, prepared = prepare_for_training(job, emit, chunk_map=chunk_map, trained_on=trained_on)
    prepared = replace(prepared, notices=[*label_notices, *prepared.notices])
    job = _with_precision(job, find_hardware(), emit)
    return ResolvedJob(job, prepared.data), prepared


def resolve_without_data(job: Job, hardware: Hardware, assumed_sizes: Sequence[Sizes], emit: Listener) -> ResolvedJob:
    """Resolves a job whose data cannot be read here. It can be planned, but not run."""
    return ResolvedJob(_with_precision(job.with_defaults(), hardware, emit), None, assumed_sizes)


def with_pinned_revision(job: Job) -> Job:
    """Names the commit of a hub model, so that every node and every later start loads the same files."""
    if job.teacher:
        with about_the_teacher():
            load_config(job.teacher)
            job = job.with_task_keys(teacher_revision=pinned_revision(job.teacher))
    return with_settled(job, job.train.precision, pinned_revision(job.model))


def noting(notices: list[Notice], emit: Listener) -> Listener:
    """Gives a listener that passes every event on to `emit`, and also keeps the notices."""

    def listen(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event)
        emit(event)

    return listen


def _with_precision(job: Job, hardware: Hardware, emit: Listener) -> Job:
    precision = settle_precision(job, load_config(job.model), hardware, emit)
    return with_settled(job, precision, job.model.revision)
