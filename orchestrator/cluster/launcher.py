"""The interface to where workers run: in this process, or on Ray."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from orchestrator.cluster.failures import Failure
from orchestrator.data.encoding import ChunkMap
from orchestrator.engine.assignment import Assignment
from orchestrator.spec.events import Listener, StateFile
from orchestrator.spec.hardware import Node
from orchestrator.spec.job import Job
from orchestrator.storage.location import Location


class Supply(NamedTuple):
    """What an autoscaler does about the workers that were asked for."""

    starting: int = 0
    """How many nodes are starting."""
    never: int = 0
    """Workers for which it has no type of node, or is at its limit."""
    failure: str | None = None
    """Why the latest node failed to start."""


class Launcher(Protocol):
    uses_gpus: bool
    can_grow: bool

    def probe(self) -> list[Node]:
        """Gives the nodes that can train now."""

    def most_workers(self, wanted: int) -> int:
        """Tells how many workers there is room for, where `wanted` are needed. It is quick."""

    def gpu_types(self) -> list[str]:
        """Gives the types of the GPUs that are up, as Ray names them."""

    def ask_for(self, workers: int) -> None:
        """Has an autoscaler make room for so many more than are running, until the next call or attempt's end."""

    def supply(self) -> Supply:
        """Tells what an autoscaler does about the latest `ask_for`."""

    def is_losing_machines(self) -> bool:
        """Tells whether a machine of the latest attempt has been warned of its end. It is quick."""

    def chunk_map(self, emit: Listener) -> ChunkMap:
        """Gives the function that encodes chunks of rows, on as many CPUs as it can."""

    def check(self, folder: Location, files: list[StateFile]) -> Iterable[str | None]:
        """Tells what is wrong with each file of a checkpoint, or None for one that is intact."""

    def starting_early(self, job: Job, workers: int) -> AbstractContextManager[None]:
        """Inside, the workers of the next attempt may already start, while its plan is made and its model fetched."""

    def attempt(self, assignment: Assignment, emit: Listener, should_stop: Callable[[], bool]) -> Failure | None:
        """Trains in fresh workers, until they finish, stop or fail."""


@contextmanager
def holding_machines(launcher: Launcher, workers: int) -> Iterator[None]:
    """Keeps an autoscaler from ending machines as idle, while they wait for a slow download or verification."""
    launcher.ask_for(workers)
    try:
        yield
    finally:
        launcher.ask_for(0)
