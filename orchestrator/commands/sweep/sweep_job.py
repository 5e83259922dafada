"""A sweep from start to end: claim the folder, refuse what no trial could do, encode once, and run the trials."""

from contextlib import ExitStack

from orchestrator.cluster.ray.launcher import RayLauncher, on_ray
from orchestrator.cluster.ray.tuner import search_with_tune
from orchestrator.cluster.scaling import Scaler
from orchestrator.cluster.staging import local_copy
from orchestrator.cluster.stopping import Stopper
from orchestrator.commands.sweep.request import SET_PREFIX, SweepRequest
from orchestrator.commands.sweep.trial_run import TrialRun
from orchestrator.commands.sweep.trials import Trials
from orchestrator.data.examples import EncodedData, Examples
from orchestrator.models.loading import weightless_model
from orchestrator.runtime.broadcast import Broadcast
from orchestrator.runtime.identity import differences, identify, with_settled
from orchestrator.runtime.request import Follow
from orchestrator.spec.errors import JobError, RunError, StoppedError, did_you_mean
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.paths import joined
from orchestrator.spec.secrets import Secrets
from orchestrator.spec.yaml_text import dump_job
from orchestrator.storage.lease import Lease
from orchestrator.storage.log import Log
from orchestrator.storage.run_folder import remove_partial_files
from orchestrator.storage.sweep import Record
from orchestrator.tasks.prepare import encode


def sweep_job(request: SweepRequest, listener: Listener, follow: Follow) -> None:
    folder, log = request.folder, Log(request.folder.log_file)
    emit = Broadcast(Secrets(request.checked[0].resources.env), listener, log)
    stopper = Stopper(emit)
    for job in {repr((job.model, job.adapter)): job for job in request.checked}.values():
        weightless_model(with_settled(job.with_defaults(), "fp32", job.model.revision))  # refuses a bad one
    with ExitStack() as stack:
        launcher = stack.enter_context(on_ray(request.checked[0], request.address, emit, for_trials=True))
        stack.enter_context(stopper.handling_signals())
        workers = _most_workers(request, launcher, stopper, emit)
        data = encode(request.checked[0], emit, on_ray=True)
        _refuse_what_is_never_evaluated(request, data)
        stack.enter_context(Lease(folder.location, emit, stopper.request))
        remove_partial_files(folder.location)
        stack.enter_context(log.writing())
        record = _record(request, data)
        trials = Trials(request, record, emit)
        if record.trials:
            emit(Notice(message=f"Going on with the sweep in {folder.location}. Trials left: {trials.left}."))
        if trials.left:
            launcher.room.require_free(workers)
            folder.best_job_file.remove()
            side_by_side = min(launcher.room.runs_side_by_side(workers), request.parallel or trials.left)
            runner = TrialRun(
                request.jobs,
                launcher.shared_by_runs_of(workers) if side_by_side > 1 else launcher,
                record.metric,
                record.higher_is_better,
                follow,
            )
            with stopper.winding_down("Stopping the trials after a checkpoint."):
                scheduler = trials.asha() if request.asha else None
                search_with_tune(trials, runner, side_by_side, stopper.is_requested, emit, scheduler)
                if stopper.is_requested():
                    raise StoppedError("on request. The same command resumes the sweep.")
        _write_best_job(request, record)


def _most_workers(request: SweepRequest, launcher: RayLauncher, stopper: Stopper, emit: Listener) -> int:
    """Refuses trials that the cluster can never host."""
    by_range = {job.resources.workers: job.resources for job in request.checked}
    return max(Scaler(resources, launcher, stopper, emit).gather()[1] for resources in by_range.values())


def _refuse_what_is_never_evaluated(request: SweepRequest, data: EncodedData) -> None:
    metrics = [SET_PREFIX + name for name in data.evals]
    if request.metric.startswith(SET_PREFIX) and request.metric not in metrics:
        raise JobError(f"there is no metric '{request.metric}'. {did_you_mean(request.metric, metrics)}")
    examples = len(Examples(local_copy(data).train.shards))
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
    if changed := list(differences(identity, record.identity)):
        raise JobError(
            f"{folder.location} holds another sweep. It differs in {'; '.join(changed)}. Set another output.path."
        )
    return record


def _write_best_job(request: SweepRequest, record: Record) -> None:
    if (best := record.best) is None:
        failed = [trial for trial in record.trials if trial.error]
        cause = f"Trial {failed[0].number} failed: {failed[0].error}" if failed else f"No {record.metric} was finite."
        raise RunError(f"none of the {len(record.trials)} trials gave a result. {cause}")
    job = request.jobs.at(best.overrides, joined(request.folder.path, "best"))
    request.folder.best_job_file.write(dump_job(job.model_dump(mode="json", exclude_unset=True)))
