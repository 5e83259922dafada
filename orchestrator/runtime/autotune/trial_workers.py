"""Workers that measure plans. They stay for as long as the plans' setup is the same and nothing has failed."""

import threading
from dataclasses import replace

from orchestrator.cluster.failures import Failure
from orchestrator.cluster.ray.launcher import RayLauncher
from orchestrator.cluster.ray.tuner import Ended
from orchestrator.engine.assignment import Assignment, Order, Signal
from orchestrator.spec.errors import StoppedError
from orchestrator.spec.events import Event, Listener, Measured, ignore
from orchestrator.spec.plan import Plan


class Loading(Event):
    """Fresh workers are started."""


class TrialWorkers:
    def __init__(self, launcher: RayLauncher, assignment: Assignment) -> None:
        self._launcher = launcher
        self._assignment = assignment
        self._workers: threading.Thread | None = None
        self._order: Order = Signal.STOP
        self._emit: Listener = ignore
        self._measuring = False

    def begin(self, proposal: Plan, emit: Listener) -> None:
        is_ready = isinstance(self._order, Plan) and self._order.setup == proposal.setup and not self._measuring
        if not is_ready:
            self.close()
        self._emit = emit
        self._measuring = True
        self._order = proposal
        if not is_ready:
            emit(Loading())
            self._workers = threading.Thread(target=self._keep_workers, args=[proposal], daemon=True)
            self._workers.start()

    def close(self) -> None:
        self._order = Signal.STOP
        if self._workers:
            self._workers.join()

    def _keep_workers(self, plan: Plan) -> None:
        try:
            failure = self._launcher.direct(replace(self._assignment, plan=plan), self._hear, self._current_order)
        except Exception as error:
            failure = Failure.of(error, rank=0)
        self._order = Signal.STOP
        self._end(failure)

    def _current_order(self) -> Order:
        if self._order is Signal.STOP and self._measuring:
            raise StoppedError("the time for trials is over.")
        return self._order

    def _hear(self, event: Event) -> None:
        self._emit(event)
        if isinstance(event, Measured):
            self._end(None)

    def _end(self, failure: Failure | None) -> None:
        if self._measuring:
            self._measuring = False
            self._emit(Ended(failure=failure))
