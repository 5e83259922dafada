"""A run from start to end: lock its folder, resolve the job, and supervise the attempts."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from orchestrator.cluster.launcher import Launcher
from orchestrator.cluster.scaling import Scaler
from orchestrator.models.config import load_config
from orchestrator.runtime.context import VerbContext
from orchestrator.runtime.identity import identify, refuse_other_job, refuse_other_model
from orchestrator.runtime.opening import open_run
from orchestrator.runtime.request import Request
from orchestrator.runtime.resolve import resolve, with_pinned_revision
from orchestrator.runtime.supervisor import Supervisor
from orchestrator.spec.errors import DataError, DoesNotFitError, JobError, RunError, StoppedError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job
from orchestrator.spec.resources import Resources
from orchestrator.storage.lease import Lease
from orchestrator.storage.recorder import Recorder
from orchestrator.storage.run_folder import RunFolder, remove_partial_files
from orchestrator.tasks.prepare import encode


def run_job(request: Request, context: VerbContext, launcher: Launcher | None = None) -> None:
    """Trains the job to its end, or raises. A sweep gives its trials a `launcher` that is already connected."""
    folder, emit = request.folder, context.emit
    with ExitStack() as stack:
        log = stack.enter_context(context.logging(folder.log_file))
        job = _with_checked_model(request)
        lease = stack.enter_context(_owning(folder, context))
        stack.enter_context(log.writing())
        if folder.summary().status == "finished" and folder.model.exists():
            _confirm_finished(job, request, emit)
            return
        if launcher is None:
            launcher = stack.enter_context(_launcher(request, job, context))
        resources = job.resources if request.use_ray else Resources()
        scaler = Scaler(resources, launcher, context.stopper, emit)
        resolved, prepared = resolve(job, scaler.first_hardware, emit, launcher.chunk_map(emit), _trained_on(folder))
        summary = open_run(resolved, prepared, request, emit)
        recorder = Recorder(folder, summary, resolved.job, lease.is_held, emit)
        followers = stack.enter_context(request.follow(resolved.job, emit))
        context.listeners += [recorder, *followers, lambda _event: _refuse_if_lost(lease, folder)]
        # The error is stored in the summary, so it is redacted before it gets there.
        with _recording_the_end(recorder), context.secrets.hidden_in_errors():
            if request.tune_seconds:
                from orchestrator.runtime.autotune.tune_job import tune_before_run  # it imports Ray

                tune_before_run(resolved, request, context, scaler)
            Supervisor(resolved, request, context, scaler, recorder).run()


def _with_checked_model(request: Request) -> Job:
    """Refuses a model that cannot be read, or is not that of `--from`, before the run folder is made."""
    job = with_pinned_revision(request.job)
    load_config(job.model)
    if request.origin and not request.folder.has_trained():
        refuse_other_model(job, RunFolder(request.origin.run))
    return job


@contextmanager
def _owning(folder: RunFolder, context: VerbContext) -> Iterator[Lease]:
    """Holds the folder's lock. A job that is refused leaves no folder behind."""
    try:
        with Lease(folder.location, context.emit, context.stopper.request) as lease:
            remove_partial_files(folder.location)
            yield lease
    except (JobError, DataError, DoesNotFitError):
        folder.remove_if_unused()
        raise


def _trained_on(folder: RunFolder) -> str | None:
    """Gives the digest of the data that the folder's run has trained on so far."""
    identity = folder.identity() if folder.has_trained() else None
    return identity.train_data if identity else None


def _confirm_finished(job: Job, request: Request, emit: Listener) -> None:
    folder = request.folder
    data = encode(job, emit, trained_on=_trained_on(folder))
    refuse_other_job(job, folder, identify(job, data, request.origin))
    emit(Notice(message=f"{folder.location} is finished, and is not trained again."))


@contextmanager
def _launcher(request: Request, job: Job, context: VerbContext) -> Iterator[Launcher]:
    if request.use_ray:
        from orchestrator.cluster.ray.launcher import on_ray

        for_trials = request.tune_seconds is not None
        with on_ray(job, request.address, context.emit, context.stopper, for_trials=for_trials) as launcher:
            yield launcher
        return
    from orchestrator.cluster.in_process import InProcessLauncher

    workers, accelerator = job.resources.workers, job.resources.accelerator
    if workers and workers.min > 1:
        context.emit(Notice(message=f"Without Ray there is one worker, not the job's {workers.min}.", warning=True))
    if accelerator:
        context.emit(Notice(message=f"Without Ray this machine's device is used, {accelerator} or not.", warning=True))
    yield InProcessLauncher()


def _refuse_if_lost(lease: Lease, folder: RunFolder) -> None:
    if lease.lost and threading.current_thread() is threading.main_thread():
        raise RunError(f"another process has taken over {folder.location}, after this one was silent for too long.")


@contextmanager
def _recording_the_end(recorder: Recorder) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, StoppedError) as error:
        recorder.finish("stopped", str(error) or "interrupted")
        raise
    except Exception as error:
        recorder.finish("failed", str(error))
        raise
    recorder.finish("finished")
