"""Finding the fastest plan that fits, with few traces."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

from orchestrator.data.examples import Sizes
from orchestrator.data.resolved import ResolvedJob
from orchestrator.planner.forecast import Forecast, Forecaster
from orchestrator.planner.ladder import valid_plans
from orchestrator.planner.machines import most_workers_on
from orchestrator.planner.speed import Speedometer
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.spec.plan import Plan
from orchestrator.spec.units import format_bytes


class MemoryNeed(NamedTuple):
    """What a plan needs of one limited memory."""

    limit: Literal["device", "resources.device_memory", "host", "resources.host_memory"]
    needed: int
    available: int
    wanted: int
    """With the margin: what the allocator would like to keep, and the error that a prediction may have."""

    @property
    def spare(self) -> int:
        return self.available - self.needed

    @property
    def is_tight(self) -> bool:
        return self.wanted > self.available

    @property
    def fill(self) -> float:
        return self.needed / self.available

    @property
    def is_set_by_job(self) -> bool:
        return self.limit.startswith("resources.")

    def describe(self) -> str:
        where = "of RAM on a node" if "host" in self.limit else "on each worker"
        source = f"{self.limit} allows" if self.is_set_by_job else "there is"
        return f"{format_bytes(self.needed)} {where}, and {source} {format_bytes(self.available)}"


class MemoryNeeds(NamedTuple):
    """On the smallest device, and on the fullest node."""

    device: MemoryNeed
    host: MemoryNeed

    @property
    def tightest(self) -> MemoryNeed:
        return max(self, key=lambda demand: demand.fill)


@dataclass(frozen=True)
class PlanningProblem:
    """A job on some hardware, with all that the planner has found out about it so far."""

    resolved: ResolvedJob
    hardware: Hardware
    workers: int
    proven_ceiling: int | None = None
    """What a worker may need at most, going by plans that ran out of memory."""

    @property
    def job(self) -> Job:
        return self.resolved.job

    @property
    def sizes(self) -> Sizes:
        return self.resolved.sizes

    @property
    def eval_sizes(self) -> Sequence[Sizes]:
        return self.resolved.eval_sizes

    def with_job(self, job: Job) -> "PlanningProblem":
        """Gives the same problem for a variant of the job."""
        return replace(self, resolved=self.resolved.with_job(job))

    @cached_property
    def forecaster(self) -> Forecaster:
        return Forecaster(self.job, self.hardware, self.sizes, self.eval_sizes)

    @cached_property
    def speedometer(self) -> Speedometer:
        return Speedometer(self.job, self.hardware, self.workers, self.sizes, self.forecaster)

    @cached_property
    def ladder(self) -> list[Plan]:
        """All valid plans, fastest first."""
        return sorted(self._plans, key=self.speedometer.rank) if len(self._plans) > 1 else self._plans

    @cached_property
    def leanest(self) -> list[Plan]:
        """No other plan needs less of either memory than all of these."""
        by_gathering = sorted(self._leanest_of_family.values(), key=lambda plan: plan.gathering, reverse=True)
        return sorted({(plan.placement, plan.accumulation > 1): plan for plan in by_gathering}.values(), key=size_of)

    @cached_property
    def _leanest_of_family(self) -> dict[tuple, Plan]:
        by_size = sorted(self._plans, key=lambda plan: (-plan.recompute, *size_of(plan)), reverse=True)
        return {_family(plan): plan for plan in by_size}

    @cached_property
    def _plans(self) -> list[Plan]:
        on_gpu = self.hardware.kind != "cpu"
        return valid_plans(self.job, self.workers, self.sizes, self.forecaster.traced_model, on_gpu, self.eval_sizes)

    @cached_property
    def _node_kinds(self) -> set[tuple[int, int]]:
        """Workers and RAM."""
        nodes = {(node.slots, node.host_memory_bytes): node for node in self.hardware.nodes}.values()
        return {(most_workers_on(node, self.hardware, self.workers), node.host_memory_bytes) for node in nodes}

    def demands(self, plan: Plan) -> MemoryNeeds:
        return self._demands(self.forecaster.forecast(plan))

    def _demands(self, forecast: Forecast) -> MemoryNeeds:
        allowed, runtime = self.job.resources, forecast.runtime_bytes
        needed, wanted = forecast.least_bytes, forecast.with_margin(forecast.unbounded_bytes)
        device = [MemoryNeed("device", needed + runtime, self.hardware.smallest_device.memory_bytes, wanted + runtime)]
        if allowed.device_memory:
            device.append(MemoryNeed("resources.device_memory", needed, allowed.device_memory, wanted))
        if self.proven_ceiling:
            device.append(MemoryNeed("device", needed, self.proven_ceiling, wanted))
        host = []
        for workers, memory in self._node_kinds:
            needed = forecast.host_bytes(workers)
            host.append(MemoryNeed("host", needed, memory, forecast.with_margin(needed)))
            if allowed.host_memory:
                host.append(
                    MemoryNeed("resources.host_memory", needed, allowed.host_memory, forecast.with_margin(needed))
                )
        return MemoryNeeds(min(device, key=lambda demand: demand.spare), max(host, key=lambda demand: demand.fill))

    def predicted_bytes(self, plan: Plan) -> int:
        """What a run will measure on a worker. Near the limit, a GPU's allocator gives its cache back."""
        forecast, device = self.forecaster.forecast(plan), self.demands(plan).device
        return min(forecast.unbounded_bytes, forecast.least_bytes + max(0, device.spare))

    def fits(self, plan: Plan) -> bool:
        return self._holds(plan, lambda demands: demands.tightest.fill <= 1)

    def has_margin(self, plan: Plan) -> bool:
        return self._holds(plan, lambda demands: not any(demand.is_tight for demand in demands))

    def has_margin_on_device(self, plan: Plan) -> bool:
        return self._holds(plan, lambda demands: not demands.device.is_tight and demands.host.fill <= 1)

    def _holds(self, plan: Plan, condition: Callable[[MemoryNeeds], bool]) -> bool:
        cheapest_first = (self.forecaster.floor, self.forecaster.forecast)
        return all(condition(self._demands(predict(plan))) for predict in cheapest_first)

    def safest_fastest(self, accepts: Callable[[Plan], bool] = lambda plan: True) -> Plan | None:
        """The fastest plan that keeps the margin; or else that keeps it on the device; or else that fits."""
        for condition in (self.has_margin, self.has_margin_on_device, self.fits):
            if plan := self.fastest(partial(_both, condition, accepts)):
                return plan
        return None

    def is_tight(self, plan: Plan) -> bool:
        return self.fits(plan) and not self.has_margin(plan)

    def anything_fits(self) -> bool:
        return any(map(self.fits, self.leanest))

    def nearest_miss(self) -> Plan:
        """One that fits the device is nearer than any that does not, as RAM is the easier to come by."""

        def distance(plan: Plan) -> tuple[float, float, int]:
            device, host = self.demands(plan)
            on_gpu = self.hardware.kind != "cpu"
            return max(1, device.fill) if on_gpu else 1, max(device.fill, host.fill), plan.micro_batch_tokens

        return min(self.leanest, key=distance)

    def fastest(self, accepts: Callable[[Plan], bool]) -> Plan | None:
        """`accepts` must take any plan of a family that is leaner than one which it takes."""
        if accepts(self.ladder[0]):
            return self.ladder[0]

        @cache
        def largest_accepted(family: tuple, recompute: float) -> tuple[int, int]:
            if not accepts(self._leanest_of_family[family]):
                return 0, 0
            line = sorted((p for p in self._plans if p.recompute == recompute and _family(p) == family), key=size_of)
            # From the small end, where the answer mostly is, and whose traces other lines share.
            end = 1
            while end < len(line) and accepts(line[end - 1]):
                end *= 2
            count = bisect_left(line, True, end // 2, min(end, len(line)), key=lambda plan: not accepts(plan))
            return size_of(line[count - 1]) if count else (0, 0)

        likely = (plan for plan in self.ladder if size_of(plan) <= largest_accepted(_family(plan), plan.recompute))
        return next(filter(accepts, likely), None)  # an allocator's cache can be larger for a smaller micro-batch


def _both(first: Callable[[Plan], bool], second: Callable[[Plan], bool], plan: Plan) -> bool:
    return first(plan) and second(plan)


def _family(plan: Plan) -> tuple:
    """Within one, memory only falls with smaller micro-batches and more recomputation."""
    return *plan.sharding, plan.accumulation > 1


def size_of(plan: Plan) -> tuple[int, int]:
    return plan.micro_batch_tokens, plan.micro_batch
