"""`--no-ray`: one worker in this process, for debuggers and profilers."""

import gc
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

import torch

from orchestrator.cluster.environment import environment
from orchestrator.cluster.failures import Failure
from orchestrator.cluster.launcher import Supply
from orchestrator.cluster.probe import local_hardware
from orchestrator.data.encoding import ChunkMap, in_this_process
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.ranks import join_on_this_node
from orchestrator.engine.worker import train_worker
from orchestrator.spec.events import LibraryLog, Listener, StateFile
from orchestrator.spec.hardware import Node
from orchestrator.spec.job import Job
from orchestrator.storage.checkpoints import check_here
from orchestrator.storage.location import Location


class InProcessLauncher:
    can_grow = False

    def __init__(self) -> None:
        self.uses_gpus = torch.cuda.is_available()

    def probe(self) -> list[Node]:
        return local_hardware().nodes

    def most_workers(self, wanted: int) -> int:
        return 1

    def gpu_types(self) -> list[str]:
        return []

    def ask_for(self, workers: int) -> None:
        """There is nobody to ask."""

    def supply(self) -> Supply:
        return Supply()

    def is_losing_machines(self) -> bool:
        return False

    def chunk_map(self, emit: Listener) -> ChunkMap:
        return in_this_process

    def check(self, folder: Location, files: list[StateFile]) -> Iterable[str | None]:
        return check_here(folder, files)

    def starting_early(self, job: Job, workers: int) -> AbstractContextManager[None]:
        return nullcontext()

    def attempt(self, assignment: Assignment, emit: Listener, should_stop: Callable[[], bool]) -> Failure | None:
        gc.collect()  # what a failed attempt left in cycles
        device = torch.device("cuda", 0) if self.uses_gpus else torch.device("cpu")
        with ExitStack() as stack:
            if assignment.plan.zero and not torch.distributed.is_initialized():
                stack.enter_context(environment())
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                join_on_this_node(Path(scratch, "rendezvous"), device, rank=0, size=1, timeout=60)
                stack.callback(torch.distributed.destroy_process_group)
            try:
                train_worker(assignment.on_this_node(), device, emit, should_stop)
            except Exception as error:
                emit(LibraryLog(text=traceback.format_exc()))
                return Failure.of(error, rank=0)
        return None
