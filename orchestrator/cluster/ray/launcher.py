"""Workers on Ray: a fresh Ray Train trainer for each attempt. Retrying is left to the supervisor."""

import copy
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError

from orchestrator.cluster.failures import Cause, Failure, root_cause
from orchestrator.cluster.launcher import Supply, holding_machines
from orchestrator.cluster.library_logs import logging_to, printing_to
from orchestrator.cluster.ray.autoscaler import Autoscaler
from orchestrator.cluster.ray.calls import answers, draining_nodes, on_node, start_on
from orchestrator.cluster.ray.capacity import Capacity
from orchestrator.cluster.ray.connect import connected
from orchestrator.cluster.ray.encode_tasks import in_ray_tasks
from orchestrator.cluster.ray.inspection import Inspection
from orchestrator.cluster.ray.internals import LeanTrainer, prepare_private_ray
from orchestrator.cluster.ray.mailbox import POLL_SECONDS, Mailbox, Placed, call_until_answered
from orchestrator.cluster.ray.nodes import TrainingNodes, live_types
from orchestrator.cluster.ray.worker import FileRendezvous, TcpRendezvous, Worker
from orchestrator.cluster.staging import stage
from orchestrator.cluster.stopping import Stopper
from orchestrator.data.cache import cache_path
from orchestrator.data.encoding import ChunkMap
from orchestrator.engine.assignment import Assignment, Order, Signal
from orchestrator.spec.errors import StoppedError, first_words
from orchestrator.spec.events import Event, LibraryLog, Listener, Phase, StateFile
from orchestrator.spec.hardware import Node
from orchestrator.spec.job import Job
from orchestrator.spec.secrets import values_of
from orchestrator.spec.units import parse_seconds
from orchestrator.storage.checkpoints import check_here
from orchestrator.storage.location import Location

_SECONDS_BETWEEN_LOOKS = 1
_MAY_BE_A_TIMEOUT = (Cause.KILLED, Cause.STUCK, Cause.DISCONNECTED)  # NCCL ends a stuck worker itself
_SECONDS_TO_END_WORKERS = 120
# glibc's caches of small blocks keep freed tensors from being used again, which takes up to 60% more RAM.
_TIDY_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.mxfast=0:glibc.malloc.tcache_count=0"}


@contextmanager
def on_ray(
    job: Job,
    address: str | None,
    emit: Listener,
    stopper: Stopper,
    for_trials: bool = False,
    writes_output: bool = True,
) -> Iterator["RayLauncher"]:
    """Connects to the cluster at `address`, or else starts a private Ray for as long as it is open."""
    emit(Phase(title="Connecting to Ray"))
    folders = {"output.path": job.output.path, "output.cache": cache_path(job)}
    if not writes_output:
        del folders["output.path"]
    # Without the dashboard, Train cannot free the workers of a trial whose own process was lost.
    connection = connected(address, dashboard=for_trials, variables=values_of(job.resources.env))
    # Connecting puts Ray's own handlers on its loggers and on SIGTERM, so ours are set again after it.
    with printing_to(emit), connection as private_scratch, logging_to(emit), stopper.handling_signals():
        if private_scratch:
            prepare_private_ray()
        nodes = TrainingNodes(job.resources.accelerator, Inspection(job.without_rows(), folders))
        yield RayLauncher(private_scratch, nodes)


class _Workers(NamedTuple):
    """Those of one attempt, from the moment that they begin to start."""

    mailbox: Any
    fitting: Future[object]
    scratch: tempfile.TemporaryDirectory[str]

    def dismiss(self, seconds_to_wait: float = 0) -> None:
        """Those that are still alive end themselves. Only then does Train give their resources back."""
        ray.kill(self.mailbox)
        wait([self.fitting], seconds_to_wait)
        self.scratch.cleanup()


class RayLauncher:
    def __init__(self, private_scratch: Path | None, nodes: TrainingNodes) -> None:
        self.uses_gpus = nodes.use_gpus
        self.can_grow = private_scratch is None
        self.capacity = Capacity(nodes, is_private=private_scratch is not None)
        self._scratch = private_scratch
        self._nodes = nodes
        self._autoscaler = Autoscaler(nodes.slot)
        self._own_node = ray.get_runtime_context().get_node_id()
        self._staged: set[str] = set()
        self._workers_of_each: int | None = None
        self._nodes_in_use: set[str] = set()
        self._is_warned = False
        self._looked_at = 0.0
        self._started_early: _Workers | None = None

    def probe(self) -> list[Node]:
        nodes = self._nodes.probe()
        if not (self._workers_of_each and self._nodes.use_gpus):
            return nodes
        return [_share_of(node, self._workers_of_each) for node in nodes]

    def shared_by_runs_of(self, workers: int) -> "RayLauncher":
        """Gives a launcher for runs side by side, each of which may count on its GPUs' share of a node's RAM."""
        shared = copy.deepcopy(self)
        shared._workers_of_each = workers
        return shared

    def most_workers(self, wanted: int) -> int:
        return self.capacity.most_workers(wanted)

    def gpu_types(self) -> list[str]:
        return live_types()

    def ask_for(self, workers: int) -> None:
        if self.can_grow:
            self._autoscaler.ask_for(workers)

    def supply(self) -> Supply:
        return self._autoscaler.supply()

    def is_losing_machines(self) -> bool:
        """Tells whether Ray drains a node of the latest attempt's workers, as it does on a spot machine's warning."""
        if self.can_grow and not self._is_warned and time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            self._is_warned = bool(self._nodes_in_use & draining_nodes())
        return self._is_warned

    def chunk_map(self, emit: Listener) -> ChunkMap:
        return partial(in_ray_tasks, emit=emit)

    def check(self, folder: Location, files: list[StateFile]) -> Iterable[str | None]:
        """Spreads the files over the nodes. Those of a node that is lost meanwhile are read here."""
        nodes = list(self._nodes.known) or [self._own_node]
        shares = {node: files[number :: len(nodes)] for number, node in enumerate(nodes[: len(files)])}
        others = shares.keys() - {self._own_node}
        calls = {node: start_on(node, check_here, folder, shares[node]) for node in others}
        found = {self._own_node: check_here(folder, shares.get(self._own_node, []))} | answers(calls)
        for node, share in shares.items():
            if node in found:
                yield from found[node]
            else:
                yield from check_here(folder, share)

    @contextmanager
    def starting_early(self, job: Job, workers: int) -> Iterator[None]:
        """On a cluster they would take their GPUs from other jobs, so there they start with the attempt."""
        if self._scratch:
            self._started_early = self._start(job, workers)
        try:
            yield
        except Exception:  # an interrupt does not wait
            if self._started_early:
                self._started_early.dismiss(_SECONDS_TO_END_WORKERS)
            raise
        finally:
            self._started_early = None

    def attempt(self, assignment: Assignment, emit: Listener, should_stop: Callable[[], bool]) -> Failure | None:
        return self.direct(assignment, emit, lambda: Signal.STOP if should_stop() else Signal.GO_ON)

    def direct(self, assignment: Assignment, emit: Listener, order: Callable[[], Order]) -> Failure | None:
        """Starts the workers, and passes them the current order until they end."""
        self._nodes_in_use = set()
        self._is_warned = False
        self.stage(assignment, emit)
        self.ask_for(0)  # the workers need the slots that were held for them
        emit(Phase(title="Starting the workers"))
        workers = self._started_early or self._start(assignment.job, assignment.plan.workers)
        self._started_early = None
        try:
            call_until_answered(lambda: ray.get(workers.mailbox.assign.remote(assignment)))
            reported, silence = self._relay(workers.mailbox, workers.fitting, emit, order)
        except ray.exceptions.OutOfMemoryError:  # Ray kills the newest processes, not the largest
            return Failure(cause=Cause.MEMORY, message="a node ran out of memory")
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError):
            return Failure(cause=Cause.DISCONNECTED, message="the connection to the workers was lost")
        except StoppedError:
            workers.dismiss(_SECONDS_TO_END_WORKERS)
            raise
        finally:
            workers.dismiss()
            self.ask_for(0)
        error = workers.fitting.exception()
        if error is None:
            return None
        emit(LibraryLog(text=str(error)))
        failure = root_cause([*reported, *_seen_by_ray(error)])
        timeout = assignment.job.resources.collective_timeout
        if failure.cause in _MAY_BE_A_TIMEOUT and silence >= parse_seconds(timeout):
            return Failure(cause=Cause.STUCK, message=f"the workers waited for one another for {timeout}")
        return failure

    def stage(self, assignment: Assignment, emit: Listener) -> None:
        new = self._nodes.known.keys() - self._staged
        if not new:
            return
        emit(Phase(title="Fetching the model"))
        with holding_machines(self, assignment.plan.workers):
            calls = {node: start_on(node, stage, assignment.resolved) for node in new - {self._own_node}}
            if self._own_node in new:
                stage(assignment.resolved)
            self._staged |= {self._own_node, *answers(calls)}

    def _relay(
        self, mailbox: Any, fitting: Future[object], emit: Listener, order: Callable[[], Order]
    ) -> tuple[list[Failure], float]:
        """Passes events on until training ends. Gives the workers' failures, and the seconds since they progressed."""
        failures = []
        heard_at = time.monotonic()
        collected = 0
        done = False

        def collect() -> list[Event]:
            return ray.get(mailbox.collect.remote(order(), collected))

        while not done:
            done = bool(wait([fitting], timeout=POLL_SECONDS).done)
            for event in call_until_answered(collect):
                collected += 1
                if isinstance(event, Failure):
                    failures.append(event)
                elif isinstance(event, Placed):
                    self._nodes_in_use.add(event.node)
                else:
                    if not isinstance(event, LibraryLog):
                        heard_at = time.monotonic()
                    emit(event)
        return failures, time.monotonic() - heard_at

    def _start(self, job: Job, workers: int) -> _Workers:
        mailbox = ray.remote(Mailbox).options(**on_node(self._own_node)).remote()
        # Train insists on storage, but keeps nothing of ours, and needs it only on this node. In the run's bucket it
        # would ask for rights that the cluster's roles lack.
        scratch = tempfile.TemporaryDirectory(prefix="ray-train-", dir=self._scratch, ignore_cleanup_errors=True)
        return _Workers(mailbox, _in_background(self._trainer(job, workers, mailbox, scratch.name).fit), scratch)

    def _trainer(self, job: Job, workers: int, mailbox: Any, scratch: str) -> LeanTrainer:
        name = uuid.uuid4().hex  # Train resumes a name that it has seen
        cpus = self.capacity.cpus_for_each(workers)
        rendezvous_file = self._scratch and self._scratch / name
        timeout = int(parse_seconds(job.resources.collective_timeout))
        worker = Worker(mailbox, max(1, int(cpus)), rendezvous_file)
        return LeanTrainer(
            lambda: worker.run(),
            torch_config=FileRendezvous() if rendezvous_file else TcpRendezvous(timeout_s=timeout),
            scaling_config=ScalingConfig(
                num_workers=workers,
                use_gpu=self._nodes.use_gpus,
                resources_per_worker=self._nodes.slot | {"CPU": cpus},
            ),
            run_config=RunConfig(
                name=name,
                storage_path=scratch,
                worker_runtime_env=None if self._nodes.use_gpus else {"env_vars": _TIDY_HEAP},
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            ),
        )


def _share_of(node: Node, workers: int) -> Node:
    """Gives the node with only as much of its RAM as goes with so many of its GPUs."""
    share = min(node.slots, workers) / node.slots
    return node.model_copy(update={"host_memory_bytes": int(node.host_memory_bytes * share)})


def _in_background(function: Callable[[], object]) -> Future[object]:
    """Off the main thread, Train leaves signals alone. The thread is a daemon, so that an interrupt need not wait."""
    future: Future[object] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def _seen_by_ray(error: BaseException) -> Iterable[Failure]:
    """Yields the failures that workers could not report themselves."""
    if isinstance(error, PermissionError):
        yield Failure.of(error, rank=0)
    if not isinstance(error, WorkerGroupError):
        if "running low on memory" in str(error):
            yield Failure(cause=Cause.MEMORY, message="a node ran out of memory")
        cause = first_words(getattr(error, "controller_failure", error))
        yield Failure(cause=Cause.DISCONNECTED, message=f"the workers could not be started or kept running ({cause})")
        return
    yield Failure(cause=Cause.DISCONNECTED, message="the workers were lost")
    for rank, failure in error.worker_failures.items():
        death = getattr(failure, "health_check_failure", None)
        if isinstance(death, ray.exceptions.OutOfMemoryError):
            yield Failure(cause=Cause.MEMORY, message=f"the node of worker {rank} ran out of memory")
        elif death is not None:
            yield Failure(cause=Cause.KILLED, message=f"worker {rank} was killed, or its node was lost")
