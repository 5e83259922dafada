"""A file that grows line by line, and survives storage that is full or away."""

import os
import time

from orchestrator.storage.location import Location

_UPLOAD_SECONDS = 30


class Journal:
    """Local files are appended to at once. Objects cannot be, so they are rewritten from time to time."""

    def __init__(self, file: Location, content: bytes) -> None:
        self._file = file
        self._content = bytearray(content)
        self._stored: int | None = None  # None: the file is not known to be a prefix of the content
        self._flushed_at = 0.0

    def append(self, line: str) -> None:
        """Adds a line. After an OSError the line is still held, and goes out with the next."""
        self._content += f"{line}\n".encode(errors="replace")
        if self._file.is_local or time.monotonic() - self._flushed_at > _UPLOAD_SECONDS:
            self.flush()

    def flush(self, *, durably: bool = False) -> None:
        stored = self._stored
        self._stored = None  # until the write has succeeded
        self._flushed_at = time.monotonic()
        if self._file.is_local and stored is not None:
            with self._file.local_path.open("ab") as file:
                file.write(self._content[stored:])
                if durably:
                    file.flush()
                    os.fsync(file.fileno())
        elif stored != len(self._content):
            self._file.write(bytes(self._content))
        self._stored = len(self._content)
