"""How many workers a run gets: as many as there is room for, within the job's range."""

import time
from collections.abc import Callable

from orchestrator.cluster.launcher import Launcher, Supply, holding_machines
from orchestrator.cluster.stopping import Stopper
from orchestrator.spec.errors import DoesNotFitError, RunError
from orchestrator.spec.events import Listener, Phase
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.resources import DEFAULT_WAIT, Resources, WorkerRange
from orchestrator.spec.units import parse_seconds

WAIT_SECONDS = 3600
_LOOK_EVERY_SECONDS = 3
_REFUSED_FOR_SECONDS = 10  # two of the autoscaler's rounds
_SECONDS_FOR_STRAGGLERS = 120


class Scaler:
    """Refuses, when it is made, a cluster that is too small and will stay so."""

    def __init__(
        self,
        resources: Resources,
        launcher: Launcher,
        stopper: Stopper,
        emit: Listener,
        before_machines_start: Callable[[], object] = lambda: None,
    ) -> None:
        self._resources, self._launcher, self._stopper, self._emit = resources, launcher, stopper, emit
        self._wanted = resources.workers or WorkerRange(max=None if launcher.uses_gpus else 1)
        self._looked_at, self._room = time.monotonic(), self._workers()
        if resources.accelerator and launcher.can_grow and self._room < self._wanted.min:
            before_machines_start()
            self._wait_for_first_machines()
        nodes, self._room = launcher.probe(), self._workers()
        if not nodes or self._room < self._wanted.min:
            raise self._too_few(self._room if nodes else 0)
        self.first_hardware = Hardware(nodes=nodes)

    def gather(self) -> tuple[Hardware, int]:
        """Waits until there are enough machines."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._stopper.is_requested() and time.monotonic() < deadline:
            nodes, self._room = self._launcher.probe(), self._workers()
            if nodes and self._room >= self._wanted.min:
                return Hardware(nodes=nodes), self._room
            with holding_machines(self._launcher, self._most):
                self._wait_a_moment()
                while self._room < self._wanted.min and time.monotonic() < deadline:
                    self._wait_a_moment()
        raise RunError("the lost machines did not come back within an hour. The same command resumes.")

    def could_grow(self, workers: int) -> bool:
        """Only while that many workers run, from whom the request for more could else take their places."""
        if time.monotonic() - self._looked_at > _LOOK_EVERY_SECONDS:
            self._looked_at, self._room = time.monotonic(), self._workers()
            self._launcher.ask_for((self._wanted.max or workers) - workers)
        return self._room > workers

    def _wait_for_first_machines(self) -> None:
        wait, least = self._resources.wait or DEFAULT_WAIT, self._wanted.min
        self._emit(
            Phase(title=f"Asking the cluster for {self._most} × {self._resources.accelerator}, for up to {wait}")
        )
        possible_at, deadline = time.monotonic(), time.monotonic() + parse_seconds(wait)
        with holding_machines(self._launcher, self._most):
            supply = self._wait_a_moment()
            while self._room < least:
                possible_at = time.monotonic() if self._most - supply.never >= least else possible_at
                if time.monotonic() - possible_at > _REFUSED_FOR_SECONDS:
                    raise self._too_few(self._room, f", and cannot grow past {self._most - supply.never}")
                if time.monotonic() > deadline:
                    failure = f"; the last machine failed to start: {supply.failure}" if supply.failure else ""
                    raise self._too_few(self._room, f" after {wait} (resources.wait){failure}")
                supply = self._wait_a_moment()
            # Starting without them would cost a restart for each.
            deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
            while self._room < self._most and supply.starting and time.monotonic() < deadline:
                supply = self._wait_a_moment()

    def _wait_a_moment(self) -> Supply:
        self._stopper.is_requested()
        time.sleep(_LOOK_EVERY_SECONDS)
        supply, self._room = self._launcher.supply(), self._workers()
        news = [f"there is room for {self._room} of {self._most} workers"]
        news += [f"{supply.starting} node(s) are starting"] * bool(supply.starting)
        news += [f"one failed to start: {supply.failure}"] * bool(supply.failure)
        self._emit(Phase(title=f"Waiting for machines: {'; '.join(news)}"))
        return supply

    def _too_few(self, room: int, outlook: str = "") -> DoesNotFitError:
        accelerator, types = self._resources.accelerator, ", ".join(self._launcher.gpu_types()) or "none"
        if accelerator and accelerator.upper() != "CPU":
            advice = (
                f"The types of its GPUs are now: {types}. Set resources.accelerator to a type that it has or can "
                "start, as Ray names it (A100, without the memory), or to null; or lower resources.workers."
            )
        else:
            scale = "; for an autoscaler to start them, set resources.accelerator" * (not accelerator)
            advice = f"Lower resources.workers, or add nodes{scale * self._host.can_grow}."
        kind = accelerator or ("GPU" if self._launcher.uses_gpus else "CPU")
        return DoesNotFitError(
            f"the job needs {self._wanted.min} worker(s), one for each {kind}, and the cluster has room for "
            f"{room}{outlook}. {advice}"
        )

    @property
    def _most(self) -> int:
        return self._wanted.max or self._wanted.min

    def _workers(self) -> int:
        room = self._launcher.capacity(self._wanted.min)
        return min(room, self._wanted.max or room)
