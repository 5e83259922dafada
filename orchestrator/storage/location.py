"""A file or folder, on the local disk or in an object store. Requests to a store are retried here."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from orchestrator.spec.errors import JobError
from orchestrator.spec.paths import is_uri
from orchestrator.storage import transfer
from orchestrator.storage.retry import Result, with_retries

_GCS_OPTION = "retry_limit_seconds=10"  # Google's client would otherwise retry for 15 minutes, in silence
_S3_OPTION = "allow_delayed_open=true"  # a small file takes one request, and not the three of a multipart upload
_OPTIONS = {"gs": _GCS_OPTION, "gcs": _GCS_OPTION, "s3": _S3_OPTION}


def filesystem_of(location: str) -> tuple[fs.FileSystem, str]:
    """Returns the filesystem that holds a path or URI, and the path within it."""
    if not is_uri(location):
        return fs.LocalFileSystem(), str(Path(location).absolute())
    try:
        return with_retries(partial(fs.FileSystem.from_uri, _with_our_options(location)))
    except (OSError, ValueError) as error:
        raise JobError(f"cannot open {location}: {error}. Check the address and your credentials.") from None


def _with_our_options(uri: str) -> str:
    option = _OPTIONS.get(uri.partition("://")[0])
    if option is None or f"{option.partition('=')[0]}=" in uri:
        return uri
    if "?" in uri:
        return f"{uri}&{option}"
    return f"{uri}?{option}"


def require_bucket(location: str, key: str) -> None:
    filesystem, path = _filesystem_of(location)
    if filesystem.type_name not in ("s3", "gcs"):
        return
    bucket = path.partition("/")[0]
    try:
        is_missing = filesystem.get_file_info(bucket).type == fs.FileType.NotFound
    except OSError:  # a role may have rights only below a prefix
        return
    if is_missing:
        raise JobError(f"{key}: there is no bucket '{bucket}'. Check its name, or create it.")


_filesystem_of = lru_cache(filesystem_of)  # opening an S3 filesystem asks the network for its region


@dataclass(frozen=True)
class Location:
    root: str
    """A path, or a URI with its options."""
    parts: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, (*self.parts, name))

    def __str__(self) -> str:
        root = self.root
        if is_uri(root):
            root = root.partition("?")[0].rstrip("/")
        return "/".join((root, *self.parts))

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self._filesystem, fs.LocalFileSystem)

    @property
    def local_path(self) -> Path:
        return Path(self._path)

    def exists(self) -> bool:
        return self._info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        try:
            return self._info().is_file
        except PermissionError:
            if self.parts or self.is_local:
                raise
        self.children()  # a role that is limited to this very folder may list it, but not ask for an object of its name
        return False

    def size(self) -> int | None:
        return self._info().size

    def children(self) -> list["Location"]:
        # Arrow's listing of GCS leaves out folders that have no marker object, so all that lies below is listed.
        selector = fs.FileSelector(self._path, allow_not_found=True, recursive=self._filesystem.type_name == "gcs")
        found = self._request(partial(self._filesystem.get_file_info, selector))
        names = {info.path.removeprefix(self._path).lstrip("/").partition("/")[0] for info in found}
        return [self / name for name in sorted(names)]

    def open(self) -> pa.NativeFile:
        if self.is_local:
            return self._filesystem.open_input_file(self._path)
        return transfer.open_object(self._filesystem, self._path)

    def read(self) -> bytes:
        if not self.is_local:
            return with_retries(partial(transfer.download_whole, self._filesystem, self._path))
        with self.open() as file:
            return file.read()

    def blocks(self) -> Iterator[bytes]:
        """Gives the file's bytes in order, with one request to an object store for each block."""
        size = transfer.LOCAL_BLOCK_BYTES if self.is_local else transfer.DOWNLOAD_BLOCK_BYTES
        with self.open() as file:
            while block := file.read(size):
                yield block

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        """Yields a stream to write to. An error, or on a local disk a power cut, leaves no part of a file."""
        if not self.is_local:
            # The bytes wait in a file without a name, so that the upload can be repeated and a kill leaves nothing.
            with tempfile.TemporaryFile() as spool:
                yield pa.PythonFile(spool, "w")
                self.write_blocks(partial(transfer.blocks_of, spool, 0, spool.tell()))
            return
        self.local_path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.local_path.with_name(f".{self.name}.{uuid.uuid4().hex}.partial")
        try:
            with pa.OSFile(str(unfinished), "wb") as stream:
                yield stream
                os.fsync(stream.fileno())
            unfinished.replace(self.local_path)
        finally:
            unfinished.unlink(missing_ok=True)

    def write(self, content: str | bytes | pa.Buffer) -> None:
        if isinstance(content, str):
            content = content.encode()
        if self.is_local:
            self.write_blocks(lambda: [content])
        else:
            with_retries(partial(transfer.upload_whole, self._filesystem, self._path, content))

    def write_blocks(self, blocks: transfer.Blocks) -> None:
        if not self.is_local:
            with_retries(partial(transfer.upload, self._filesystem, self._path, blocks))
            return
        with self.create() as stream:
            for block in blocks():
                stream.write(block)

    def copy_from(self, source: "Location") -> None:
        self.write_blocks(source.blocks)

    def remove(self) -> None:
        """Removes a file, or a folder with all that it holds. What is not there is no error."""
        self._request(self._remove)

    def _remove(self) -> None:
        kind = self._filesystem.get_file_info(self._path).type
        with suppress(FileNotFoundError):
            if kind == fs.FileType.Directory:
                self._filesystem.delete_dir(self._path)
            elif kind != fs.FileType.NotFound:
                self._filesystem.delete_file(self._path)

    def _request(self, request: Callable[[], Result]) -> Result:
        if self.is_local:
            return request()
        return with_retries(request)

    @property
    def _filesystem(self) -> fs.FileSystem:
        return _filesystem_of(self.root)[0]

    @property
    def _path(self) -> str:
        return "/".join((_filesystem_of(self.root)[1].rstrip("/"), *self.parts))

    def _info(self) -> fs.FileInfo:
        return self._request(partial(self._filesystem.get_file_info, self._path))
