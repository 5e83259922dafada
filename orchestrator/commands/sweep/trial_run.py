"""A sweep's trial: an ordinary run, in the background of the trial's actor."""

import copy
import math
import threading
import traceback
from dataclasses import dataclass, replace

from orchestrator.cluster.failures import Failure
from orchestrator.cluster.ray.launcher import RayLauncher
from orchestrator.cluster.ray.tuner import Ended, Scored
from orchestrator.cluster.stopping import Stopper
from orchestrator.commands.sweep.request import SET_PREFIX, Jobs
from orchestrator.commands.sweep.space import Point
from orchestrator.runtime.context import verb_context
from orchestrator.runtime.request import Follow, checked_request
from orchestrator.runtime.run import run_job
from orchestrator.spec.events import Evaluated, Event, LibraryLog, Listener, Notice, Recovered, Stepped, ignore
from orchestrator.storage.run_folder import Evaluation

WORST = 1e30
"""The cost of a metric that is not finite, which ASHA would never stop."""


@dataclass(frozen=True)
class Proposal:
    number: int
    point: Point
    path: str


def value_of(metric: str, evaluation: Evaluated | Evaluation) -> float | None:
    value = evaluation.sets.get(
        metric.removeprefix(SET_PREFIX), getattr(evaluation, metric.removeprefix("eval."), None)
    )
    return value if value is not None and math.isfinite(value) else None


class TrialRun:
    def __init__(self, jobs: Jobs, launcher: RayLauncher, metric: str, higher_is_better: bool, follow: Follow) -> None:
        self._sign = -1 if higher_is_better else 1
        self._jobs = jobs
        self._launcher = launcher
        self._metric = metric
        self._follow = follow
        self._under_way: tuple[threading.Thread, Stopper] | None = None
        self._total_steps = 1

    def begin(self, proposal: Proposal, emit: Listener) -> None:
        self.close()
        stopper = Stopper(ignore)
        thread = threading.Thread(target=self._run, args=(proposal, stopper, emit), daemon=True)
        self._under_way = thread, stopper
        thread.start()

    def close(self) -> None:
        """A run that is not over stops after a checkpoint."""
        if self._under_way:
            thread, stopper = self._under_way
            stopper.request()
            thread.join()

    def _run(self, proposal: Proposal, stopper: Stopper, emit: Listener) -> None:
        try:
            job = self._jobs.at(proposal.point, proposal.path)
            with verb_context(job.resources.env, proposal.path, stopper) as context:
                context.listeners.append(lambda event: self._pass_on(event, emit))
                request = checked_request(job, address=None, use_ray=True, from_run=None)
                run_job(replace(request, follow=self._follow), context, copy.deepcopy(self._launcher))
        except Exception as error:
            emit(LibraryLog(text=traceback.format_exc()))
            emit(Ended(failure=Failure.of(error, rank=0)))
        else:
            emit(Ended())

    def _pass_on(self, event: Event, emit: Listener) -> None:
        match event:
            case Stepped():
                self._total_steps = event.steps
                emit(event)
            case Notice(warning=True) | Recovered():
                emit(event)
            case Evaluated(moment="during"):
                value = value_of(self._metric, event)
                cost = WORST if value is None else self._sign * value
                emit(Scored(percent_done=100 * event.step / self._total_steps, value=cost))
