"""A run from start to end: check, claim the folder, probe, settle precision, encode, then supervise."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from orchestrator.cluster.launcher import Launcher
from orchestrator.cluster.library_logs import logging_to
from orchestrator.cluster.scaling import Scaler
from orchestrator.cluster.stopping import Stopper
from orchestrator.models.config import load_config, pinned_revision
from orchestrator.planner.precision import settle_precision
from orchestrator.runtime.broadcast import Broadcast
from orchestrator.runtime.identity import identify, refuse_other_job, refuse_other_model, with_settled
from orchestrator.runtime.opening import open_run, prepare_data
from orchestrator.runtime.request import Request
from orchestrator.runtime.supervisor import Supervisor
from orchestrator.spec.errors import DataError, DoesNotFitError, JobError, RunError, StoppedError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job
from orchestrator.spec.resources import Resources
from orchestrator.spec.secrets import Secrets
from orchestrator.storage.lease import Lease
from orchestrator.storage.log import Log
from orchestrator.storage.recorder import Recorder
from orchestrator.storage.run_folder import RunFolder, remove_partial_files
from orchestrator.tasks.prepare import encode


def run_job(
    request: Request, listener: Listener, launcher: Launcher | None = None, stopper: Stopper | None = None
) -> None:
    """A sweep gives its trials their `launcher` and `stopper`."""
    secrets = Secrets(request.job.resources.env)
    folder, emit = request.folder, Broadcast(secrets, listener)
    stopper = stopper or Stopper(emit)
    with secrets.hidden_in_errors(), ExitStack() as stack:
        stack.enter_context(stopper.handling_signals())
        log = Log(folder.log_file)
        emit.listeners.append(log)
        stack.enter_context(logging_to(emit))
        job = with_settled(request.job, request.job.train.precision, pinned_revision(request.job.model))
        config = load_config(job.model)
        if request.origin and not folder.has_trained():
            refuse_other_model(job, RunFolder(request.origin.run))
        stack.enter_context(_tidying_up_if_refused(folder))
        lease = stack.enter_context(Lease(folder.location, emit, stopper.request))
        remove_partial_files(folder.location)
        stack.enter_context(log.writing())
        stored_identity = folder.identity() if folder.has_trained() else None
        trained_on = stored_identity.train_data if stored_identity else None
        if folder.summary().status == "finished" and folder.model.exists():
            refuse_other_job(job, folder, identify(job, encode(job, emit, trained_on=trained_on), request.origin))
            emit(Notice(message=f"{folder.location} is finished, and is not trained again."))
            return
        launcher = launcher or stack.enter_context(_launcher(request, job, emit))
        stack.enter_context(stopper.handling_signals())  # Ray has put a handler of its own on SIGTERM
        encoded = cache(partial(prepare_data, job, emit, request.use_ray, trained_on))
        resources = job.resources if request.use_ray else Resources()
        scaler = Scaler(resources, launcher, stopper, emit, before_machines_start=encoded)
        precision = settle_precision(job, config, scaler.first_hardware, emit)
        job, prepared = encoded()
        job, data = with_settled(job, precision, job.model.revision), prepared.data
        recorder = Recorder(folder, open_run(job, prepared, request, emit), job, lease.is_held, emit)
        followers = stack.enter_context(request.follow(job, emit))
        emit.listeners += [recorder, *followers, lambda _: _refuse_if_lost(lease, folder)]
        with _recording_the_end(recorder), secrets.hidden_in_errors():
            stored = job.without_rows()  # workers have no use for rows that were given in memory
            if request.tune_seconds:
                from orchestrator.runtime.autotune.tune_job import tune_before_run

                tune_before_run(request, stored, data, launcher, scaler, stopper, emit)
            Supervisor(
                stored, data, request.origin, folder, recorder, launcher, scaler, stopper, emit, request.profile
            ).run()


@contextmanager
def _launcher(request: Request, job: Job, emit: Listener) -> Iterator[Launcher]:
    if not request.use_ray:
        from orchestrator.cluster.in_process import InProcessLauncher

        if (workers := job.resources.workers) and workers.min > 1:
            emit(Notice(message=f"Without Ray there is one worker, not the job's {workers.min}.", warning=True))
        if accelerator := job.resources.accelerator:
            emit(Notice(message=f"Without Ray this machine's device is used, {accelerator} or not.", warning=True))
        yield InProcessLauncher()
        return
    from orchestrator.cluster.ray.launcher import on_ray

    with on_ray(job, request.address, emit, for_trials=request.tune_seconds is not None) as launcher:
        yield launcher


@contextmanager
def _tidying_up_if_refused(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (JobError, DataError, DoesNotFitError):
        folder.remove_if_unused()
        raise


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
