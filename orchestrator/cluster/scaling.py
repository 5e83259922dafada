"""How many workers a run gets: as many as there is room for, within the job's range."""

import time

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
    """It refuses a cluster that is too small at once, unless an autoscaler may yet start the machines."""

    def __init__(self, resources: Resources, launcher: Launcher, stopper: Stopper, emit: Listener) -> None:
        self.launcher = launcher
        self._resources = resources
        self._stopper = stopper
        self._emit = emit
        self._wanted = resources.workers or WorkerRange(max=None if launcher.uses_gpus else 1)
        self._looked_at = time.monotonic()
        self._available = self._workers()
        self._first_hardware: Hardware | None = None
        if not (resources.accelerator and launcher.can_grow and self._available < self._wanted.min):
            self._first_hardware = self._probe()

    def first_hardware(self) -> Hardware:
        """Gives the hardware that the run starts on. It asks the autoscaler for it, and waits, if need be."""
        if self._first_hardware is None:
            self._wait_for_first_machines()
            self._first_hardware = self._probe()
        return self._first_hardware

    def _probe(self) -> Hardware:
        nodes = self.launcher.probe()
        self._available = self._workers()
        if not nodes:
            raise self._too_few(0)
        if self._available < self._wanted.min:
            raise self._too_few(self._available)
        return Hardware(nodes=nodes)

    def gather(self) -> tuple[Hardware, int]:
        """Waits until there are enough machines."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._stopper.poll() and time.monotonic() < deadline:
            nodes = self.launcher.probe()
            self._available = self._workers()
            if nodes and self._available >= self._wanted.min:
                return Hardware(nodes=nodes), self._available
            with holding_machines(self.launcher, self._most):
                self._wait_a_moment()
                while self._available < self._wanted.min and time.monotonic() < deadline:
                    self._wait_a_moment()
        raise RunError("the lost machines did not come back within an hour. The same command resumes.")

    def could_grow(self, workers: int) -> bool:
        """Asks for more machines, and tells whether they have come.

        Call it only while the `workers` run: the request could otherwise take their places.
        """
        if time.monotonic() - self._looked_at > _LOOK_EVERY_SECONDS:
            self._looked_at = time.monotonic()
            self._available = self._workers()
            self.launcher.ask_for((self._wanted.max or workers) - workers)
        return self._available > workers

    def _wait_for_first_machines(self) -> None:
        wait, least = self._resources.wait or DEFAULT_WAIT, self._wanted.min
        self._emit(
            Phase(title=f"Asking the cluster for {self._most} × {self._resources.accelerator}, for up to {wait}")
        )
        possible_at, deadline = time.monotonic(), time.monotonic() + parse_seconds(wait)
        with holding_machines(self.launcher, self._most):
            supply = self._wait_a_moment()
            while self._available < least:
                if self._most - supply.never >= least:
                    possible_at = time.monotonic()
                if time.monotonic() - possible_at > _REFUSED_FOR_SECONDS:
                    raise self._too_few(self._available, f", and cannot grow past {self._most - supply.never}")
                if time.monotonic() > deadline:
                    failure = f"; the last machine failed to start: {supply.failure}" if supply.failure else ""
                    raise self._too_few(self._available, f" after {wait} (resources.wait){failure}")
                supply = self._wait_a_moment()
            # Starting without them would cost a restart for each.
            deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
            while self._available < self._most and supply.starting and time.monotonic() < deadline:
                supply = self._wait_a_moment()

    def _wait_a_moment(self) -> Supply:
        self._stopper.poll()  # no worker runs, so a request to stop raises
        time.sleep(_LOOK_EVERY_SECONDS)
        supply = self.launcher.supply()
        self._available = self._workers()
        news = [f"there is room for {self._available} of {self._most} workers"]
        if supply.starting:
            news.append(f"{supply.starting} node(s) are starting")
        if supply.failure:
            news.append(f"one failed to start: {supply.failure}")
        self._emit(Phase(title=f"Waiting for machines: {'; '.join(news)}"))
        return supply

    def _too_few(self, capacity: int, outlook: str = "") -> DoesNotFitError:
        accelerator, types = self._resources.accelerator, ", ".join(self.launcher.gpu_types()) or "none"
        if accelerator and accelerator.upper() != "CPU":
            advice = (
                f"The types of its GPUs are now: {types}. Set resources.accelerator to a type that it has or can "
                "start, as Ray names it (A100, without the memory), or to null; or lower resources.workers."
            )
        elif self.launcher.can_grow and not accelerator:
            advice = (
                "Lower resources.workers, or add nodes; for an autoscaler to start them, set resources.accelerator."
            )
        else:
            advice = "Lower resources.workers, or add nodes."
        kind = accelerator or ("GPU" if self.launcher.uses_gpus else "CPU")
        return DoesNotFitError(
            f"the job needs {self._wanted.min} worker(s), one for each {kind}, and the cluster has room for "
            f"{capacity}{outlook}. {advice}"
        )

    @property
    def _most(self) -> int:
        return self._wanted.max or self._wanted.min

    def _workers(self) -> int:
        capacity = self.launcher.most_workers(self._wanted.min)
        return min(capacity, self._wanted.max or capacity)
