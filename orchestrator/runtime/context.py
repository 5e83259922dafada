"""The one context around every verb: it redacts secrets, handles signals, explains storage faults and keeps the log."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from orchestrator.cluster.library_logs import logging_to
from orchestrator.cluster.stopping import Stopper
from orchestrator.spec.events import Event, Listener
from orchestrator.spec.secrets import Secrets
from orchestrator.storage.location import Location
from orchestrator.storage.log import Log
from orchestrator.storage.retry import explaining_storage


class VerbContext:
    def __init__(self, secrets: Secrets, stopper: Stopper | None) -> None:
        self.secrets = secrets
        self.stopper = stopper or Stopper(self.emit)
        self.listeners: list[Listener] = []
        self._lock = threading.RLock()

    def emit(self, event: Event) -> None:
        """Gives an event, redacted, to every listener. Events of several threads arrive one at a time."""
        event = self.secrets.hidden_in_fields(event)
        with self._lock:
            for listener in self.listeners:
                listener(event)

    @contextmanager
    def logging(self, file: Location) -> Iterator[Log]:
        """Collects the events, and what the libraries that are imported by now log.

        Nothing reaches the file before `Log.writing`, since the verb may not own its folder yet.
        """
        log = Log(file)
        self.listeners.append(log)
        with logging_to(self.emit):
            yield log


@contextmanager
def verb_context(
    variables: Sequence[str] = (), storage: str | None = None, stopper: Stopper | None = None
) -> Iterator[VerbContext]:
    """Inside it, no secret is printed or raised, and SIGTERM counts as Ctrl-C.

    Args:
        variables: The names in `resources.env`, whose values are secrets too.
        storage: The folder that an `OSError` is blamed on, if the verb has one.
        stopper: Lets another thread stop the verb, as a sweep does with its trials.
    """
    context = VerbContext(Secrets(variables), stopper)
    with ExitStack() as stack:
        stack.enter_context(context.secrets.hidden_in_errors())
        stack.enter_context(context.secrets.hidden_in_output())
        if storage:
            stack.enter_context(explaining_storage(storage))
        stack.enter_context(context.stopper.handling_signals())
        yield context
