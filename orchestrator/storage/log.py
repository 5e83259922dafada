"""The run's log: what the libraries printed, among the run's own notices."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.spec.events import Event, LibraryLog, Notice, Phase
from orchestrator.storage.journal import Journal
from orchestrator.storage.location import Location

_MOST_CHATTER = 2**24  # characters from one start, so that a library that repeats itself cannot fill the disk


class Log:
    """A listener. It holds its lines back until the run owns the folder, and never fails a run."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._early: list[str] = []
        self._journal: Journal | None = None
        self._characters = 0

    def __call__(self, event: Event) -> None:
        match event:
            case LibraryLog() if self._characters > _MOST_CHATTER:
                return
            case LibraryLog(text=text) | Notice(message=text) | Phase(title=text, done=None):
                self._characters += len(text)
                self._early.append(f"{time.strftime('%F %T')} {text}")
        while self._journal and self._early:
            with suppress(OSError):
                self._journal.append(self._early.pop(0))

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._journal = journal = Journal(self._file, self._file.read() if self._file.exists() else b"")
        try:
            yield
        finally:
            self._journal = None
            with suppress(OSError):
                journal.flush()
