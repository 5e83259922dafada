"""A sweep from start to end: refuse what no trial could do, encode the data once, and run the trials."""

from contextlib import ExitStack

from orchestrator.cluster.ray.launcher import on_ray
from orchestrator.cluster.ray.tuner import search_with_tune
from orchestrator.cluster.scaling import Scaler
from orchestrator.commands.sweep.request import SET_PREFIX, SweepRequest
from orchestrator.commands.sweep.trial_run import TrialRun
from orchestrator.commands.sweep.trials import Trials
from orchestrator.data.examples import EncodedData
from orchestrator.data.resolved import ResolvedJob
from orchestrator.models.loading import weightless_model
from orchestrator.runtime.context import VerbContext
from orchestrator.runtime.identity import differences, identify, with_settled
from orchestrator.runtime.request import Follow
from orchestrator.runtime.resolve import resolve
from orchestrator.spec.errors import JobError, RunError, StoppedError, did_you_mean
from orchestrator.spec.events import Notice
from orchestrator.spec.paths import joined
from orchestrator.spec.yaml_text import dump_job
from orchestrator.storage.lease import Lease
from orchestrator.storage.run_folder import remove_partial_files
from orchestrator.storage.sweep import Record


def sweep_job(request: SweepRequest, context: VerbContext, follow: Follow) -> None:
    folder, emit, first = request.folder, context.emit, request.checked[0]
    with ExitStack() as stack:
        log = stack.enter_context(context.logging(folder.log_file))
        _refuse_bad_models(request)
        launcher = stack.enter_context(on_ray(first, request.address, emit, context.stopper, for_trials=True))
        # Each of these refuses trials that the cluster can never host.
        resources = {job.resources.workers: job.resources for job in request.checked}
        scalers = [Scaler(wanted, launcher, context.stopper, emit) for wanted in resources.values()]
        resolved, _ = resolve(first, scalers[0].first_hardware, emit, launcher.chunk_map(emit))
        _refuse_what_is_never_evaluated(request, resolved)
        workers = _most_workers(scalers)
        stack.enter_context(Lease(folder.location, emit, context.stopper.request))
        remove_partial_files(folder.location)
        stack.enter_context(log.writing())
        record = _record(request, resolved.encoded)
        trials = Trials(request, record, emit)
        if record.trials:
            emit(Notice(message=f"Going on with the sweep in {folder.location}. Trials left: {trials.left}."))
        if trials.left:
            launcher.capacity.require_free(workers)
            folder.best_job_file.remove()
            side_by_side = min(launcher.capacity.runs_side_by_side(workers), request.parallel or trials.left)
            if side_by_side > 1:
                launcher = launcher.shared_by_runs_of(workers)
            runner = TrialRun(request.jobs, launcher, record.metric, record.higher_is_better, follow)
            _run_trials(trials, runner, side_by_side, request.asha, context)
        _write_best_job(request, record)


def _run_trials(trials: Trials, runner: TrialRun, side_by_side: int, use_asha: bool, context: VerbContext) -> None:
    scheduler = trials.asha() if use_asha else None
    with context.stopper.winding_down("Stopping the trials after a checkpoint."):
        search_with_tune(trials, runner, side_by_side, context.stopper.poll, context.emit, scheduler)
        if context.stopper.poll():
            raise StoppedError("on request. The same command resumes the sweep.")


def _refuse_bad_models(request: SweepRequest) -> None:
    """Builds each different model and adapter without weights, which raises if it cannot be done."""
    different = {repr((job.model, job.adapter)): job for job in request.checked}
    for job in different.values():
        weightless_model(with_settled(job.with_defaults(), "fp32", job.model.revision))


def _most_workers(scalers: list[Scaler]) -> int:
    most = 0
    for scaler in scalers:
        scaler.first_hardware()
        _, workers = scaler.gather()
        most = max(most, workers)
    return most


def _refuse_what_is_never_evaluated(request: SweepRequest, resolved: ResolvedJob) -> None:
    metrics = [SET_PREFIX + name for name in resolved.encoded.evals]
    if request.metric.startswith(SET_PREFIX) and request.metric not in metrics:
        raise JobError(f"there is no metric '{request.metric}'. {did_you_mean(request.metric, metrics)}")
    examples = len(resolved.sizes)
    jobs = [job.with_defaults() for job in request.checked]
    if request.asha and all(job.train.total_steps(examples) <= (job.output.eval_every or 0) for job in jobs):
        raise JobError("ASHA could stop no trial, as none is evaluated before its last step. Lower output.eval_every.")


def _record(request: SweepRequest, data: EncodedData) -> Record:
    """The folder's own, if it is of the same sweep. The number of trials may grow."""
    first, folder = request.checked[0], request.folder
    identity = {
        **first.model_dump(mode="json", include={"task", "model", "adapter", "train"}),
        "content": identify(first, data, origin=None).model_dump(include={"model", "train_data", "eval_data"}),
        "space": request.space.describe(),
        "metric": request.metric,
        "search": request.search,
        "scheduler": "asha" if request.asha else None,
        "seed": request.seed,
    }
    record = folder.record()
    if record is None or not any(trial.steps or trial.is_settled for trial in record.trials):
        return Record(
            kind="orchestrator sweep",
            metric=request.metric,
            higher_is_better=request.higher_is_better,
            identity=identity,
        )
    changed = list(differences(identity, record.identity))
    if changed:
        raise JobError(
            f"{folder.location} holds another sweep. It differs in {'; '.join(changed)}. Set another output.path."
        )
    return record


def _write_best_job(request: SweepRequest, record: Record) -> None:
    best = record.best
    if best is None:
        failed = [trial for trial in record.trials if trial.error]
        cause = f"Trial {failed[0].number} failed: {failed[0].error}" if failed else f"No {record.metric} was finite."
        raise RunError(f"none of the {len(record.trials)} trials gave a result. {cause}")
    job = request.jobs.at(best.overrides, joined(request.folder.path, "best"))
    request.folder.best_job_file.write(dump_job(job.model_dump(mode="json", exclude_unset=True)))
