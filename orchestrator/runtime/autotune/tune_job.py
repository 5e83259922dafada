"""The two ways into a search for a plan: `tune`, and `run --tune`."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.cluster.launcher import Launcher
from orchestrator.cluster.ray.launcher import RayLauncher, on_ray
from orchestrator.cluster.scaling import Scaler
from orchestrator.cluster.stopping import Stopper
from orchestrator.data.examples import EncodedData
from orchestrator.models.config import load_config, pinned_revision
from orchestrator.planner.precision import settle_precision
from orchestrator.runtime.autotune.search import NothingMeasuredError, PlanSearch
from orchestrator.runtime.autotune.tuned import tuning_file, tunings_folder
from orchestrator.runtime.broadcast import Broadcast
from orchestrator.runtime.identity import with_settled
from orchestrator.runtime.request import Request
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job
from orchestrator.spec.secrets import Secrets
from orchestrator.spec.tuning import Tuning
from orchestrator.storage.log import Log
from orchestrator.tasks.prepare import encode, with_labels


def tune_job(request: Request, listener: Listener) -> Tuning:
    assert request.tune_seconds
    with prepared_search(request, listener) as (search, stopper):
        return search.run(request.tune_seconds, stopper)


def tune_before_run(
    request: Request, job: Job, data: EncodedData, launcher: Launcher, scaler: Scaler, stopper: Stopper, emit: Listener
) -> None:
    """Not again when the same command resumes."""
    assert request.tune_seconds and isinstance(launcher, RayLauncher)
    hardware, workers = scaler.gather()
    if tuning_file(job, data, hardware, workers).read():
        return
    search = PlanSearch(job, data, launcher, hardware, workers, request.folder.log_file, emit)
    try:
        emit(search.run(request.tune_seconds, stopper))
    except NothingMeasuredError as error:
        emit(Notice(message=f"The planner's choice is used, as tuning gave no plan: {error}", warning=True))


@contextmanager
def prepared_search(request: Request, listener: Listener) -> Iterator[tuple[PlanSearch, Stopper]]:
    log_file = tunings_folder(request.job) / f"{request.folder.location.name}.log"
    log = Log(log_file)
    secrets = Secrets(request.job.resources.env)
    emit = Broadcast(secrets, listener, log)
    stopper, job = Stopper(emit), request.job
    config, revision = load_config(job.model), pinned_revision(job.model)
    connection = on_ray(job, request.address, emit, for_trials=True, writes_output=False)
    with secrets.hidden_in_errors(), connection as launcher, stopper.handling_signals():
        scaler = Scaler(job.resources, launcher, stopper, emit)
        job = with_settled(job, settle_precision(job, config, scaler.first_hardware, emit), revision)
        job = with_labels(job, emit)
        data = encode(job, emit, on_ray=True)
        with log.writing():
            yield PlanSearch(job, data, launcher, *scaler.gather(), log_file, emit), stopper
