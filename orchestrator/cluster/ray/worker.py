"""What Ray Train runs in each worker. Train's controller imports this too, so the engine is imported late."""

import gc
import time
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray.train.torch
import torch
from ray.train.backend import Backend

from orchestrator.cluster.environment import importing
from orchestrator.cluster.failures import Failure
from orchestrator.cluster.ray.mailbox import EventSender, Placed, call_until_answered
from orchestrator.engine.assignment import Assignment, Signal
from orchestrator.spec.errors import RunError
from orchestrator.spec.events import LibraryLog
from orchestrator.spec.units import parse_seconds

_SECONDS_BETWEEN_ASKING = 0.2


class _NoProcessGroup(Backend):
    share_cuda_visible_devices = True


class TcpRendezvous(ray.train.torch.TorchConfig):
    """Train makes the process group, and the worker selects its own device."""

    @property
    def train_func_context(self) -> type[nullcontext]:
        return nullcontext


class FileRendezvous(TcpRendezvous):
    """Leaves it to the workers to make their process group."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoProcessGroup


@dataclass(frozen=True)
class Worker:
    mailbox: Any
    threads: int
    rendezvous_file: Path | None

    def run(self) -> None:
        context = ray.train.get_context()
        rank = context.get_world_rank()
        with EventSender(lambda *arguments: ray.get(self.mailbox.post.remote(*arguments)), rank) as sender:
            sender.capture_output()
            sender.emit(Placed(node=ray.get_runtime_context().get_node_id()))
            try:
                self._train(sender, rank, context.get_world_size())
            except Exception as error:
                sender.emit(LibraryLog(text=traceback.format_exc()))
                sender.emit(Failure.of(error, rank))
                raise RunError("the driver has been told the cause") from None

    def _train(self, sender: EventSender, rank: int, size: int) -> None:
        with importing():
            from orchestrator.engine.measuring import measure_plans
            from orchestrator.engine.ranks import join_on_this_node
            from orchestrator.engine.worker import train_worker
        gc.freeze()
        assignment = self._awaited_assignment()
        device = _device()
        torch.set_num_threads(self.threads)  # Ray sets 1 for a GPU worker, which would throttle offloaded Adam
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if self.rendezvous_file:
            timeout = parse_seconds(assignment.job.resources.collective_timeout)
            join_on_this_node(self.rendezvous_file, device, rank, size, timeout)
        assignment = assignment.on_this_node()
        if assignment.trial:
            measure_plans(assignment, device, sender.emit, lambda: sender.order)
        else:
            train_worker(assignment, device, sender.emit, lambda: sender.order is Signal.STOP)

    def _awaited_assignment(self) -> Assignment:
        """No GPU is touched before it has come."""
        while not (assignment := call_until_answered(lambda: ray.get(self.mailbox.assignment.remote()))):
            time.sleep(_SECONDS_BETWEEN_ASKING)
        return assignment


def _device() -> torch.device:
    device = ray.train.torch.get_device()
    # Train numbers a node's GPUs by CUDA's variable. Under ROCm, Ray shows each worker only its own.
    if device.type == "cuda" and torch.version.hip:
        return torch.device("cuda", 0)
    return device
