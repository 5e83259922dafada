"""Events from the workers to the driver, and its order the other way, with no Ray call inside a step.

A call that meets a network fault may or may not have arrived. So both sides repeat their calls, and say how many events
came before: each event is passed on once, and in order.
"""

import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Self

import ray

from orchestrator.engine.assignment import Assignment, Order, Signal
from orchestrator.spec.events import Event, LibraryLog

POLL_SECONDS = 0.5
"""Each call wakes three processes, which a CPU worker pays for."""


class Placed(Event):
    """A worker has started on the node with this id."""

    node: str


class Mailbox:
    """It runs as an actor on the driver's node. Nothing that passes through it may make it import torch."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._posted: Counter[int] = Counter()
        self._collected = 0
        self._assignment: Assignment | None = None
        self._order: Order = Signal.GO_ON

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def assignment(self) -> Assignment | None:
        """Workers may start before the driver has a plan for them."""
        return self._assignment

    def post(self, rank: int, posted_before: int, events: list[Event]) -> Order:
        new = events[self._posted[rank] - posted_before :]
        self._events += new
        self._posted[rank] += len(new)
        return self._order

    def collect(self, order: Order, collected_before: int) -> list[Event]:
        """Keeps the events that it gives, until the next call shows that they arrived."""
        del self._events[: collected_before - self._collected]
        self._collected = collected_before
        self._order = order
        return list(self._events)


def call_until_answered(call: Callable[[], Any]) -> Any:
    """Raises `ActorDiedError` when the mailbox is gone for good, which Ray decides."""
    while True:
        try:
            return call()
        except ray.exceptions.ActorUnavailableError:
            time.sleep(POLL_SECONDS)


class EventSender:
    """A worker's thread that takes its events, and all that it prints, to the mailbox."""

    def __init__(self, post: Callable[[int, int, list[Event]], Order], rank: int) -> None:
        self._post = post
        self._rank = rank
        self._posted = 0
        self._outbox: SimpleQueue[Event] = SimpleQueue()
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._printed_bytes = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._deliver_until_done, daemon=True)
        self.order: Order = Signal.GO_ON

    def emit(self, event: Event) -> None:
        self._outbox.put(event)

    def capture_output(self) -> None:
        for descriptor in (1, 2):
            os.dup2(self._printed.fileno(), descriptor)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        sys.stdout.flush()
        self._done.set()
        self._thread.join()

    def _deliver_until_done(self) -> None:
        try:
            while not self._done.wait(POLL_SECONDS):
                self._deliver()
            self._deliver()
        except BaseException:
            # Mostly the driver has given this attempt up, or is dead. Whatever the cause, nothing that this worker
            # trains could be committed any more: free the GPU, and write no more.
            os._exit(1)

    def _deliver(self) -> None:
        events = [self._outbox.get() for _ in range(self._outbox.qsize())]
        printed = os.pread(self._printed.fileno(), 2**18, self._printed_bytes)
        if printed:
            self._printed_bytes += len(printed)
            lines = printed.decode(errors="replace").splitlines()
            events.append(LibraryLog(text="\n".join(f"[worker {self._rank}] {line}" for line in lines)))
        self.order = call_until_answered(lambda: self._post(self._rank, self._posted, events))
        self._posted += len(events)
