"""The outer loop: plan, make an attempt from the last checkpoint, and after a setback do so again."""

from contextlib import suppress
from dataclasses import dataclass

from orchestrator.cluster.failures import Cause, Failure
from orchestrator.cluster.launcher import Launcher, holding_machines
from orchestrator.cluster.scaling import Scaler
from orchestrator.cluster.staging import local_copy
from orchestrator.cluster.stopping import Stopper
from orchestrator.data.examples import EncodedData, Examples
from orchestrator.engine.assignment import Assignment
from orchestrator.planner.choose import choose_plan
from orchestrator.runtime.autotune.tuned import tokens_of_run, tuned_plan, tuning_file
from orchestrator.runtime.identity import reference_key
from orchestrator.runtime.recovery import FailedAttempt, RetryPolicy
from orchestrator.spec.errors import DoesNotFitError, JobError, StoppedError
from orchestrator.spec.events import Event, Listener, ModelSaved, Notice, Phase, Planned, Recovered, Stepped, StopFailed
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.spec.plan import Plan
from orchestrator.storage.checkpoints import Checkpoint, DamagedCheckpointError
from orchestrator.storage.recorder import Recorder
from orchestrator.storage.run_folder import Origin, RunFolder

_WARNED = "a machine was warned of its end"


@dataclass
class Supervisor:
    job: Job
    data: EncodedData
    origin: Origin | None
    folder: RunFolder
    recorder: Recorder
    launcher: Launcher
    scaler: Scaler
    stopper: Stopper
    emit: Listener
    """Reaches the recorder too."""
    profile: bool = False

    def __post_init__(self) -> None:
        local = local_copy(self.data)
        self._sizes = Examples(local.train.shards).sizes
        self._eval_sizes = [Examples(encoded.shards).sizes for encoded in local.evals.values()]
        self._retry_policy = RetryPolicy(self.folder.log_file)
        self._summary = self.recorder.summary
        self._summary.total_steps = self.job.train.total_steps(len(self._sizes))
        self._finished = False

    def run(self) -> None:
        cause = "the run's process ended without stopping" if self._summary.status == "running" else None
        while not self._finished:
            self.stopper.unsaved_work = False
            hardware, workers = self.scaler.gather()
            with holding_machines(self.launcher, workers):  # the attempt takes their slots over
                planned, checkpoint = self._plan(hardware, workers), self._latest_checkpoint()
                self._announce(cause, planned, checkpoint.step if checkpoint else 0)
                cause = self._attempt(planned, checkpoint, hardware)

    def _plan(self, hardware: Hardware, workers: int) -> Planned:
        self.emit(Phase(title="Planning"))
        failed = [plan for plan in self._out_of_memory(hardware) if plan.workers == workers]
        if self._retry_policy.suspects_memory() and self._summary.plan and self._summary.plan.workers == workers:
            with suppress(DoesNotFitError):  # a suspicion is no reason to give up
                return choose_plan(
                    self.job, hardware, workers, self._sizes, [*failed, self._summary.plan], eval_sizes=self._eval_sizes
                )
        file, tokens = tuning_file(self.job, self.data, hardware, workers), tokens_of_run(self.job, self._sizes)
        if not failed and (tuned := tuned_plan(file, tokens, self.emit)):
            return tuned
        try:
            return choose_plan(self.job, hardware, workers, self._sizes, failed, eval_sizes=self._eval_sizes)
        except DoesNotFitError:
            self._out_of_memory(hardware).clear()  # a new start may find memory that something else held
            raise

    def _out_of_memory(self, hardware: Hardware) -> list[Plan]:
        device, resources = hardware.smallest_device, self.job.resources
        host_memory = resources.host_memory or min(node.host_memory_bytes for node in hardware.nodes)
        memory = f"{device.name} with {resources.device_memory or device.memory_bytes} bytes, host {host_memory}"
        return self._summary.out_of_memory.setdefault(memory, [])

    def _latest_checkpoint(self) -> Checkpoint | None:
        for step in reversed(self.folder.checkpoints.steps()):
            self.emit(Phase(title=f"Verifying the checkpoint of step {step}"))
            try:
                return self.folder.checkpoints.open(step, self.launcher.check)
            except DamagedCheckpointError as error:
                self.emit(Notice(message=f"Going back further, as {error}.", warning=True))
        if self.origin is None:
            return None
        try:
            return RunFolder(self.origin.run).checkpoints.open(self.origin.step, self.launcher.check)
        except (DamagedCheckpointError, FileNotFoundError) as error:
            raise JobError(f"--from: {error}. Name another step with RUN@step, in a new output.path.") from None

    def _best_checkpoint(self) -> Checkpoint | None:
        if self.recorder.costs() and not self.job.train.early_stopping:
            return None  # the workers have no use for it
        for step in self.recorder.checkpoints_by_merit():
            try:
                return self.folder.checkpoints.open(step, self.launcher.check)
            except DamagedCheckpointError as error:
                self.emit(Notice(message=f"Taking the next best, as {error}.", warning=True))
        return None

    def _announce(self, cause: str | None, planned: Planned, start: int) -> None:
        reached, old_plan = self.recorder.last_step(), self._summary.plan
        self.recorder.rewind(start)
        if cause and old_plan:
            lost = max(0, reached - start)
            self.emit(Recovered(cause=cause, step=reached, steps_lost=lost, old_plan=old_plan, new_plan=planned.plan))
        elif start:
            self.emit(Notice(message=f"Going on after step {start}."))
        self.emit(planned)

    def _attempt(self, planned: Planned, checkpoint: Checkpoint | None, hardware: Hardware) -> str | None:
        """Gives the cause, if another attempt is to follow."""
        summary, plan, start = self._summary, planned.plan, self._summary.steps
        assignment = Assignment(
            self.job,
            plan,
            self.data,
            checkpoint,
            evaluate_first=summary.eval_before is None and start == (self.origin.step if self.origin else 0),
            earlier_costs=self.recorder.costs(),
            earlier_best=self._best_checkpoint(),
            reference_key=reference_key(self.job) if self.job.task.type == "dpo" else None,
            profile=self.profile,
        )
        failure = self.launcher.attempt(assignment, self._observe, lambda: self._should_stop(plan.workers))
        if self._finished:
            return None
        if self.stopper.is_requested():
            saved = self.folder.checkpoints.steps()
            kept = f"the checkpoint of step {saved[-1]}" if saved else "the start"
            raise StoppedError(
                f"after step {summary.steps} of {summary.total_steps}. The same command resumes from {kept}."
            )
        if failure is None:
            return _WARNED if self.launcher.is_losing_machines() else "more machines have joined"
        if failure.cause in (Cause.KILLED, Cause.DISCONNECTED) and self.launcher.is_losing_machines():
            failure = Failure(cause=Cause.DISCONNECTED, message=_WARNED)  # no kill to suspect a lack of memory behind
        if failure.cause == Cause.MEMORY:
            self._out_of_memory(hardware).append(plan)
        self._retry_policy.note(FailedAttempt(failure, plan, summary.steps, made_steps=summary.steps > start))
        return failure.message

    def _observe(self, event: Event) -> None:
        self.stopper.unsaved_work |= isinstance(event, Stepped)
        self._finished |= isinstance(event, ModelSaved)
        self.emit(event)
        if isinstance(event, StopFailed):
            self.stopper.could_not_save(event.step)

    def _should_stop(self, workers: int) -> bool:
        if self.stopper.is_requested() or self.launcher.is_losing_machines():
            return True
        return self.stopper.unsaved_work and self.scaler.could_grow(workers)
