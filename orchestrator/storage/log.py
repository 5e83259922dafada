"""The run's log: what the libraries printed, among the run's own notices."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.spec.events import Event, LibraryLog, Notice, Phase
from orchestrator.storage.journal import Journal
from orchestrator.storage.location import Location

_MOST_CHARACTERS = 2**24  # from one start, so that a library that repeats itself cannot fill the disk


class Log:
    """A listener that writes the log. It buffers its lines until the run owns the folder, and never fails a run."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._pending: list[str] = []
        self._journal: Journal | None = None
        self._characters = 0

    def __call__(self, event: Event) -> None:
        match event:
            case LibraryLog() if self._characters > _MOST_CHARACTERS:
                return
            case LibraryLog(text=text) | Notice(message=text) | Phase(title=text, done=None):
                self._characters += len(text)
                self._pending.append(f"{time.strftime('%F %T')} {text}")
        while self._journal and self._pending:
            with suppress(OSError):
                self._journal.append(self._pending.pop(0))

    @contextmanager
    def writing(self) -> Iterator[None]:
        earlier = self._file.read() if self._file.exists() else b""
        journal = Journal(self._file, earlier)
        self._journal = journal
        try:
            yield
        finally:
            self._journal = None
            with suppress(OSError):
                journal.flush()
