"""`tune`: measures the planner's candidates on the real hardware, and stores the fastest that fits."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from orchestrator.cluster.failures import Cause, Failure
from orchestrator.cluster.ray.launcher import RayLauncher
from orchestrator.cluster.ray.tuner import Ended, search_with_tune
from orchestrator.cluster.stopping import Stopper
from orchestrator.data.resolved import ResolvedJob
from orchestrator.engine.assignment import Assignment, TrialRules
from orchestrator.planner.choose import refusal
from orchestrator.planner.hill_climbing import HEADROOM, HillClimber
from orchestrator.planner.problem import PlanningProblem
from orchestrator.runtime.autotune.trial_workers import Loading, TrialWorkers
from orchestrator.runtime.autotune.tuned import tokens_of_run, tuning_file
from orchestrator.spec.errors import DoesNotFitError, OrchestratorError, RunError, StoppedError
from orchestrator.spec.events import Event, LibraryLog, Listener, Measured, Notice, Phase
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.plan import Plan
from orchestrator.spec.tuning import Compiled, PlanTrial, Tuning, quickest
from orchestrator.spec.units import format_bytes, format_seconds
from orchestrator.storage.location import Location

_TIMED_SECONDS = 10
_FEWEST_TIMED_STEPS, _MOST_TIMED_STEPS = 2, 10
_TRIES = 2  # of a plan whose workers were lost for another reason than memory


class NothingMeasuredError(RunError):
    """The time was over, or the headroom too much. A run can still go by the planner."""


@dataclass
class PlanSearch:
    """It proposes plans to Ray Tune, and keeps what their trials measured."""

    resolved: ResolvedJob
    launcher: RayLauncher
    hardware: Hardware
    workers: int
    log: Location
    emit: Listener

    def __post_init__(self) -> None:
        self.emit(Phase(title="Planning"))
        self._problem = PlanningProblem(self.resolved, self.hardware, self.workers)
        self.climber = HillClimber(self._problem)
        self._under_way: dict[Plan, Event | None] = {}
        self._lost: Counter[Plan] = Counter()
        self._compiled: dict[tuple, Compiled] = {}
        """By the setup of the plan."""
        self._loads = 0
        self._error: OrchestratorError | None = None

    def trial_workers(self) -> TrialWorkers:
        first = next(self.climber.worth_measuring(), None)
        if first is None:
            raise DoesNotFitError(refusal(self._problem, failed=()))
        steps = math.ceil(_TIMED_SECONDS / self._problem.timing.step_seconds(first))
        rules = TrialRules(self.climber.memory_limit, min(max(steps, _FEWEST_TIMED_STEPS), _MOST_TIMED_STEPS))
        assignment = Assignment(self.resolved.for_workers(), first, trial=rules)
        self.launcher.capacity.require_free(self.workers)
        self.launcher.stage(assignment, self.emit)
        return TrialWorkers(self.launcher, assignment)

    def run(self, budget: float, stopper: Stopper) -> Tuning:
        trial_workers = self.trial_workers()
        side_by_side = self.launcher.capacity.runs_side_by_side(self.workers)
        started = time.monotonic()

        def should_stop() -> bool:
            return bool(self._error) or stopper.poll() or time.monotonic() - started > budget

        with stopper.winding_down("Ending the trials."):
            search_with_tune(self, trial_workers, side_by_side, should_stop, self.emit)
            if stopper.poll():
                raise StoppedError("on request. No plan was stored.")
        if self._error:
            raise self._error
        tuning = self._result(budget, time.monotonic() - started)
        tuning_file(self.resolved, self.hardware, self.workers).write(tuning)
        return tuning

    def propose(self) -> Plan | None:
        waiting = (plan for plan in self.climber.worth_measuring() if plan not in self._under_way)
        plan = next(waiting, None)
        if plan is None or (self._under_way and not self._has_ram_for(plan)):
            return None
        self._under_way[plan] = None
        self.emit(Phase(title=f"Measuring {plan.describe()}"))
        return plan

    def hear(self, proposal: Plan, event: Event) -> None:
        match event:
            case Loading():
                self._loads += 1
            case LibraryLog():
                self.emit(event)
            case Compiled():
                self._compiled[proposal.setup] = event
            case Measured():
                self._under_way[proposal] = event
            case Ended(failure=Failure()):
                self._under_way[proposal] = event.failure

    def conclude(self, proposal: Plan, lost: bool) -> None:
        known: dict[str, Any] = {"plan": proposal, "predicted_memory_bytes": self.climber.predicted_bytes(proposal)}
        compiled = self._compiled.get(proposal.setup, Compiled(seconds=0))
        match outcome := self._under_way.pop(proposal):
            case Measured() if compiled.fault:  # the trial ran, but not as its plan says
                self.climber.compiler_works = False
                self.emit(Notice(message=f"torch.compile failed ({compiled.fault}), so it is left out.", warning=True))
            case Measured():
                self._record(PlanTrial(fits=True, compile_seconds=compiled.seconds, **known, **outcome.model_dump()))
            case Failure(cause=Cause.MEMORY | Cause.KILLED):
                self._record(PlanTrial(fits=False, cause=outcome.message, **known))
            case Failure(cause=Cause.REFUSED | Cause.CRASH):
                self._error = outcome.error or RunError(f"{outcome.message}\nThe traceback is in {self.log}.")
            case None if lost:
                self._record(PlanTrial(fits=False, cause="the trial was killed", **known))
            case Failure(message=cause):
                self._lost[proposal] += 1
                self.emit(Notice(message=f"A trial gave no result: {cause}.", warning=True))
                if self._lost[proposal] == _TRIES:
                    self._error = RunError(f"{cause}, twice. Check that no other job holds the cluster's resources.")

    def _record(self, trial: PlanTrial) -> None:
        self.climber.trials.append(trial)
        result = trial.cause or f"{trial.tokens_per_second:,.0f} tokens/s, {format_bytes(trial.peak_memory_bytes or 0)}"
        self.emit(Notice(message=f"  {result}"))

    def _has_ram_for(self, plan: Plan) -> bool:
        """Trials on one node's GPUs share its RAM. On CPUs each has nodes of its own."""
        fill = sum(self._problem.memory_needs(each).host.fill for each in (plan, *self._under_way))
        return self.hardware.kind == "cpu" or fill <= 1

    def _result(self, budget: float, seconds: float) -> Tuning:
        best, trials = self.climber.best, self.climber.trials
        complete = next(self.climber.worth_measuring(), None) is None
        if best is None and not complete:
            raise NothingMeasuredError(f"no plan was seen to fit within {format_seconds(budget)}. Raise the budget.")
        if best is None and self._problem.anything_fits() and not self.climber.problem.anything_fits():
            raise NothingMeasuredError(f"no plan leaves {HEADROOM:.0%} of the memory free. Run the job untuned.")
        if best is None:
            raise DoesNotFitError(refusal(self._problem, [trial.plan for trial in trials]))
        return Tuning(
            plan=quickest(trials, tokens_of_run(self.resolved)).plan,
            trials=trials,
            valid_plans=len(self._problem.candidates),
            memory_limit_bytes=self.climber.memory_limit,
            model_loads=self._loads,
            seconds=seconds,
            complete=complete,
        )
