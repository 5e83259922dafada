"""One source, from its rows to an entry of the cache. Memory holds a few chunks, whatever the source's size."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pyarrow as pa

from orchestrator.data.cache import Cache, Entry, key_of
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.records import Record
from orchestrator.data.rows import Row
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.events import Listener, Phase

CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 2**19

_KEYS_THAT_SHAPE_NO_EXAMPLE = {"path", "name", "weight"}

Item = TypeVar("Item")


class Encoder(Protocol):
    """A task's way from records to examples. It is sent to other processes."""

    identity: str
    """A hash of everything besides the records that its examples depend on."""
    joins_rows: bool
    """Whether one example may hold several rows."""

    def encode(self, rows: Sequence[Row], records: Sequence[Record], tally: Tally) -> pa.RecordBatch: ...

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        """The last step, which sees all results of `encode` in order."""


@dataclass(frozen=True)
class ChunkEncoder:
    layouts: Layouts
    encoder: Encoder

    def __call__(self, rows: list[Row]) -> "EncodedChunk":
        tally = Tally()
        tally.counts["rows"] = sum(row.stands_for for row in rows)
        return self.encoder.encode(rows, self.layouts.records(rows, tally), tally), tally


EncodedChunk = tuple[pa.RecordBatch, Tally]
ChunkMap = Callable[[ChunkEncoder, Iterator[list[Row]]], Iterator[EncodedChunk]]
"""Encodes chunks, anywhere, and gives the results in order."""


def encode_source(source: Source, encoder: Encoder, cache: Cache, chunk_map: ChunkMap, emit: Listener) -> Entry:
    settings = source.spec.model_dump(exclude=_KEYS_THAT_SHAPE_NO_EXAMPLE)
    with source.naming_rows(), _older_objects_frozen():
        key = key_of(source.content_hash(), settings, source.layouts.identity, encoder.identity)
        if entry := cache.find(key):
            return entry
        tally = Tally()
        batches = _batches(source, ChunkEncoder(source.layouts, encoder), chunk_map, tally, emit)
        return cache.store(key, encoder.finish(batches, tally), tally)


def in_this_process(encode: ChunkEncoder, chunks: Iterator[list[Row]]) -> Iterator[EncodedChunk]:
    """The tokenizer uses every core and releases the interpreter, which meanwhile works on another chunk."""
    with ThreadPoolExecutor(max_workers=2) as pool:
        for future in ahead((pool.submit(encode, chunk) for chunk in chunks), 2):
            yield future.result()


def ahead(items: Iterable[Item], distance: int) -> Iterator[Item]:
    """The same items, each given out once `distance` later ones have been drawn."""
    drawn: deque[Item] = deque()
    for item in items:
        drawn.append(item)
        if len(drawn) > distance:
            yield drawn.popleft()
    yield from drawn


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Rows set off the garbage collector all the time, and it would walk through every imported library."""
    if gc.get_freeze_count():  # the application sees to that itself
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _batches(
    source: Source, encode: ChunkEncoder, chunk_map: ChunkMap, tally: Tally, emit: Listener
) -> Iterator[pa.RecordBatch]:
    title = f"Encoding {source.short_name}"
    emit(Phase(title=title, done=0, total=100))
    shares_read: deque[float] = deque()  # at the end of each chunk that is under way

    def chunks() -> Iterator[list[Row]]:
        for chunk in _chunks(source.rows(tally)):
            shares_read.append(source.share_read())
            yield chunk

    for batch, counted in chunk_map(encode, chunks()):
        tally.add(counted)
        share = max(shares_read.popleft(), tally.counts["rows"] / source.spec.limit if source.spec.limit else 0)
        emit(Phase(title=title, done=min(int(100 * share), 99), total=100))
        yield batch
    source.require_unchanged()
    emit(Phase(title=title, done=100, total=100))


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += row.characters
        if len(chunk) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
