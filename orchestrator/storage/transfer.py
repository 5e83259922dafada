"""Moves bytes to and from an object store, in few requests and bounded memory, with retries."""

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from orchestrator.spec.units import MIB
from orchestrator.storage.retry import with_retries

Blocks = Callable[[], Iterable[Any]]
"""Gives the bytes of a file from its start, as often as it is called."""

LOCAL_BLOCK_BYTES = MIB // 4  # a checkpoint's checksum is taken beside training, under the worker's memory cap
UPLOAD_BLOCK_BYTES = 8 * MIB
DOWNLOAD_BLOCK_BYTES = 32 * MIB
MOST_BYTES_IN_FLIGHT = 80 * MIB
_READ_AHEAD_BYTES = MIB  # it takes about as long as a request's latency


def blocks_of(file: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    """Gives a range of a local file that is open."""
    file.flush()
    for offset in range(start, stop, UPLOAD_BLOCK_BYTES):
        yield os.pread(file.fileno(), min(UPLOAD_BLOCK_BYTES, stop - offset), offset)


def upload(filesystem: fs.FileSystem, path: str, blocks: Blocks) -> None:
    """Uploads a file block by block. An upload that is cut short leaves no object."""
    with filesystem.open_output_stream(path, compression=None) as stream:
        try:
            in_flight = 0
            for block in blocks():
                in_flight += stream.write(block)
                if in_flight >= MOST_BYTES_IN_FLIGHT:
                    stream.flush()  # S3's client queues parts without limit, and this waits for them
                    in_flight = 0
        except BaseException:  # Arrow cannot call an upload off, so what there is of it is removed
            with suppress(OSError):
                stream.close()
                filesystem.delete_file(path)
            raise


def upload_whole(filesystem: fs.FileSystem, path: str, content: bytes | pa.Buffer) -> None:
    """Leaves the old object or the new one, whatever happens."""

    def put() -> None:
        with filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    if threading.current_thread() is not threading.main_thread():
        return put()
    # Ctrl-C between opening and writing would store an empty object, and it reaches only the main thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(put).result()


def download_whole(filesystem: fs.FileSystem, path: str) -> bytes:
    """Gives one version of an object, even while another process replaces it."""
    if filesystem.type_name == "gcs":  # a stream is a single request
        with filesystem.open_input_stream(path, compression=None) as stream:
            return stream.read()
    with filesystem.open_input_file(path) as file:
        content = file.read()
    # S3's client asks for the size, and then for that many bytes of what may by now be a longer object.
    if filesystem.get_file_info(path).size not in (len(content), None):
        raise OSError(f"{path} changed while it was read")
    return content


def open_object(filesystem: fs.FileSystem, path: str) -> pa.NativeFile:
    """Returns a file that reads ahead, and that repeats only the request that failed."""

    def connect() -> pa.NativeFile:
        file = filesystem.open_input_file(path)
        if file.closed:  # all that GCS's client tells of a first download that failed
            raise OSError(f"{path} could not be read")
        return file

    return pa.PythonFile(io.BufferedReader(_RangeReader(with_retries(connect)), _READ_AHEAD_BYTES), "r")


class _RangeReader(io.RawIOBase):
    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self._size = file.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position, DOWNLOAD_BLOCK_BYTES)
        if length <= 0:
            return 0
        content = with_retries(partial(self._file.read_at, length, self._position))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._file.close()
        super().close()
