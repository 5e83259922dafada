"""Encoded examples, kept under a hash of everything that they depend on.

An entry is its shards and a manifest. Each file gets its name only when it is whole, and the manifest comes last.
Writers of one key write the same bytes, so they need no lock.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pydantic_core
from pydantic import BaseModel, ValidationError

from orchestrator.data.examples import ORIGINS, EncodedSet, tokens_in
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import JobError
from orchestrator.spec.job import Job
from orchestrator.spec.paths import without_options
from orchestrator.storage.location import Location
from orchestrator.storage.retry import with_retries

FORMAT_VERSION = 2
"""Raise this with any change that gives other examples, or other shards, for the same job."""

SHARD_BYTES = 2**25
DEFAULT_FOLDER = ".orchestrator-cache"


class Entry(BaseModel):
    """The manifest of one set of encoded examples."""

    version: int = FORMAT_VERSION
    key: str
    shards: dict[str, int]
    """The name and size of each."""
    digest: str
    examples: int
    tokens: int
    trained_tokens: int
    tally: Tally


def key_of(*parts: Any) -> str:
    return hashlib.sha256(pydantic_core.to_json([FORMAT_VERSION, *parts])).hexdigest()[:32]


def cache_path(job: Job) -> str:
    return job.output.cache or beside(job.output.path)


def beside(run_folder: str) -> str:
    """Returns the default cache of a run, which its sibling runs share."""
    address, query = without_options(run_folder)
    parent = address.rstrip("/").rpartition("/")[0]
    if parent.endswith(":/"):
        raise JobError("output.path is a whole bucket, with no room for a cache beside it. Add a folder to it.")
    return f"{parent}/{DEFAULT_FOLDER}{query}"


class Cache:
    def __init__(self, location: str) -> None:
        self._folder = Location(location)

    def find(self, key: str) -> Entry | None:
        """Returns the entry of a key, or None unless it is complete."""
        try:
            entry = Entry.model_validate_json((self._folder / f"{key}.json").read())
            is_complete = all((self._folder / name).size() == size for name, size in entry.shards.items())
        except (OSError, ValidationError):
            return None
        return entry if is_complete else None

    def store(self, key: str, batches: Iterable[pa.RecordBatch], tally: Tally) -> Entry:
        """Writes the batches as they come. `tally` is read once they are all there."""
        totals = _Totals()
        sizes: dict[str, int] = {}
        for index, shard in enumerate(_shards(totals.add(batch) for batch in batches if len(batch))):
            name = f"{key}-{index:05d}.arrow"
            self._write(name, shard)
            sizes[name] = shard.size
        entry = Entry(key=key, shards=sizes, digest=totals.digest(), tally=tally, **totals.sums)
        self._write(f"{key}.json", entry.model_dump_json().encode())
        return entry

    def batches(self, entry: Entry) -> Iterator[pa.RecordBatch]:
        for name in entry.shards:
            with self._explained(), (self._folder / name).open() as file:
                reader = pa.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))

    def encoded_set(self, entry: Entry) -> EncodedSet:
        _, query = without_options(self._folder.root)
        return EncodedSet(tuple(f"{self._folder / name}{query}" for name in entry.shards), entry.digest)

    def _write(self, name: str, content: bytes | pa.Buffer) -> None:
        write = partial((self._folder / name).write, content)
        with self._explained():
            if self._folder.is_local:
                write()
            else:
                with_retries(write)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise JobError(
                f"the cache {self._folder} cannot be used: {str(error).rstrip('.')}. "
                "Empty it, or set output.cache to a place that can be written to and has room."
            ) from None


def _shards(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Buffer]:
    """Builds each shard in memory, as an object store would keep the part that was written before a bad row."""
    for first in batches:
        shard = pa.BufferOutputStream()
        with pa.ipc.new_file(shard, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
                if shard.tell() >= SHARD_BYTES:
                    break
        yield shard.getvalue()


class _Totals:
    """Sums and hashes examples that come in batches. The result does not depend on how the batches are cut."""

    def __init__(self) -> None:
        self.sums = {"examples": 0, "tokens": 0, "trained_tokens": 0}
        self._hashes: dict[str, Any] = {}

    def add(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        self.sums["examples"] += len(batch)
        self.sums["tokens"] += int(tokens_in(batch).sum())
        self.sums["trained_tokens"] += int(batch["weight"].to_numpy().sum())
        for name in batch.schema.names:
            column = batch[name]
            if name == ORIGINS:
                continue
            if pa.types.is_list(column.type):
                self._update(f"{name} lengths", column.value_lengths())
                column = column.flatten()
            self._update(name, column)
        return batch

    def digest(self) -> str:
        return hashlib.sha256(repr({name: h.hexdigest() for name, h in self._hashes.items()}).encode()).hexdigest()

    def _update(self, name: str, values: pa.Array) -> None:
        self._hashes.setdefault(name, hashlib.sha256()).update(values.to_numpy(zero_copy_only=False).tobytes())
