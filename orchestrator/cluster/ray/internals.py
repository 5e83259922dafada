"""All that uses Ray's private names to do without its helpers.

Each is a process that takes seconds to start. Idle, each still wakes a hundred times a second, and a CPU worker's
threads then all wait for the one whose core it took.
"""

from typing import Any

from ray._private import worker
from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.metrics import ControllerMetricsCallback, WorkerMetricsCallback

_UNUSED_CALLBACKS = (DatasetsCallback, ControllerMetricsCallback, WorkerMetricsCallback)


class LeanTrainer(TorchTrainer):
    """Our workers read no Ray data set, and report their own metrics."""

    def _create_default_callbacks(self) -> list[Any]:
        return [each for each in super()._create_default_callbacks() if not isinstance(each, _UNUSED_CALLBACKS)]


def prepare_private_ray() -> None:
    """Ends the process that forwards logs, which nobody reads, and begins one that every trainer would wait for."""
    worker._global_node.kill_log_monitor(check_alive=False)
    get_or_create_autoscaling_coordinator()
