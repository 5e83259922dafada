import threading

from orchestrator.spec.events import Event, Listener
from orchestrator.spec.secrets import Secrets


class Broadcast:
    """One event at a time to every listener, whichever thread it comes from."""

    def __init__(self, secrets: Secrets, *listeners: Listener) -> None:
        self.listeners, self._secrets, self._lock = list(listeners), secrets, threading.RLock()

    def __call__(self, event: Event) -> None:
        event = self._secrets.hidden_in_fields(event)
        with self._lock:
            for listener in self.listeners:
                listener(event)
