"""How much of a cluster's CPUs and GPUs a run takes, and how many runs there is room for."""

import math
import time

import ray

from orchestrator.cluster.ray.nodes import TrainingNodes
from orchestrator.spec.errors import DoesNotFitError

_MOST_CPUS_FOR_A_GPU = 8
_SECONDS_TO_WAIT = 30


class Capacity:
    def __init__(self, nodes: TrainingNodes, is_private: bool) -> None:
        self._nodes = nodes
        self._is_private = is_private
        self._cpus_left_by_others = math.inf
        if _free("CPU") < ray.cluster_resources().get("CPU", 0):
            self._cpus_left_by_others = _free("CPU")

    def most_workers(self, wanted: int) -> int:
        if self._shares_cpus:
            return max(self._nodes.slots(), wanted)
        return self._nodes.slots()

    def cpus_for_each(self, workers: int) -> float:
        # The most that was ever free, as the workers of an attempt that has ended hold theirs for a moment longer.
        self._cpus_left_by_others = max(self._cpus_left_by_others, _free("CPU"))
        nodes = self._nodes.known.values()
        left = self._cpus_left_by_others / workers
        if self._nodes.use_gpus:
            return int(min(_MOST_CPUS_FOR_A_GPU, left, *(node.cpus // node.slots for node in nodes)))
        most = max(node.cpus for node in nodes)
        for cpus in range(int(min(most, max(1, left))), 0, -1):
            if self._workers_with(cpus) >= workers:
                return cpus
        return most * 1000 // workers / 1000  # shares of a CPU, rounded down as Ray counts them

    def runs_side_by_side(self, workers: int) -> int:
        """Tells how many runs fit at once, if each gets what it would get alone."""
        if self._nodes.use_gpus:
            return max(1, _free("GPU") // workers)
        cpus = math.ceil(self.cpus_for_each(workers))
        return max(1, min(self._workers_with(cpus), _free("CPU") // cpus) // workers)

    def require_free(self, workers: int) -> None:
        """Trials are not left waiting for what other jobs hold."""
        kind = "GPU" if self._nodes.use_gpus else "CPU"
        deadline = time.monotonic() + _SECONDS_TO_WAIT
        needed = 1 if self._shares_cpus else workers
        while _free(kind) < needed:
            if time.monotonic() > deadline:
                raise DoesNotFitError(
                    f"a trial needs {needed} free {kind}(s), and {_free(kind)} of the cluster's {self._nodes.slots()} "
                    "are free. End the jobs or actors that hold them, or lower resources.workers."
                )
            time.sleep(0.2)

    @property
    def _shares_cpus(self) -> bool:
        return self._is_private and not self._nodes.use_gpus

    def _workers_with(self, cpus: int) -> int:
        return sum(node.cpus // cpus for node in self._nodes.known.values())


def _free(kind: str) -> int:
    return int(ray.available_resources().get(kind, 0))
