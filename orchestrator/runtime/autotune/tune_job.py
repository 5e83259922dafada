"""The two ways into a search for a plan: `tune`, and `run --tune`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from orchestrator.cluster.ray.launcher import RayLauncher, on_ray
from orchestrator.cluster.scaling import Scaler
from orchestrator.data.resolved import ResolvedJob
from orchestrator.models.config import load_config
from orchestrator.runtime.autotune.search import NothingMeasuredError, PlanSearch
from orchestrator.runtime.autotune.tuned import tuning_file, tunings_folder
from orchestrator.runtime.context import VerbContext
from orchestrator.runtime.request import Request
from orchestrator.runtime.resolve import resolve
from orchestrator.spec.events import Notice
from orchestrator.spec.tuning import Tuning


def tune_job(request: Request, context: VerbContext) -> Tuning:
    assert request.tune_seconds
    with prepared_search(request, context) as search:
        return search.run(request.tune_seconds, context.stopper)


def tune_before_run(resolved: ResolvedJob, request: Request, context: VerbContext, scaler: Scaler) -> None:
    """Tunes unless a plan is stored for this hardware, as it is when the same command resumes."""
    assert request.tune_seconds and isinstance(scaler.launcher, RayLauncher)
    hardware, workers = scaler.gather()
    if tuning_file(resolved, hardware, workers).read():
        return
    search = PlanSearch(resolved, scaler.launcher, hardware, workers, request.folder.log_file, context.emit)
    try:
        context.emit(search.run(request.tune_seconds, context.stopper))
    except NothingMeasuredError as error:
        context.emit(Notice(message=f"The planner's choice is used, as tuning gave no plan: {error}", warning=True))


@contextmanager
def prepared_search(request: Request, context: VerbContext) -> Iterator[PlanSearch]:
    job, emit = request.job, context.emit
    log_file = tunings_folder(job) / f"{request.folder.location.name}.log"
    with ExitStack() as stack:
        log = stack.enter_context(context.logging(log_file))
        load_config(job.model)  # refuses a bad model before Ray starts
        connection = on_ray(job, request.address, emit, context.stopper, for_trials=True, writes_output=False)
        launcher = stack.enter_context(connection)
        scaler = Scaler(job.resources, launcher, context.stopper, emit)
        resolved, _ = resolve(job, scaler.first_hardware, emit, launcher.chunk_map(emit))
        stack.enter_context(log.writing())
        hardware, workers = scaler.gather()
        yield PlanSearch(resolved, launcher, hardware, workers, log_file, emit)
