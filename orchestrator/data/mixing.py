"""Sets that are made of encoded sources: mixtures, and the two sides of an evaluation fraction."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import Cache, Entry, key_of
from orchestrator.data.encoding import Encoder
from orchestrator.data.holdout import documents_in, held_out_rows, with_every_class_trained
from orchestrator.data.repeats import origins_in, row_of_each_example
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.spec.errors import JobError

MOST_GROWTH = 20
"""A mixture may have this many times the examples of its sources."""

_EXAMPLES_AT_ONCE = 1000


class Mixture(NamedTuple):
    train: Entry
    held_out: Entry | None
    examples: list[int]
    """How many of the training examples each source gives."""


class _Side(NamedTuple):
    entries: Sequence[Entry]
    times: list[np.ndarray]
    """How often each example of each entry is taken."""


def mix(
    entries: Sequence[Entry], spec: DataSpec, encoder: Encoder, cache: Cache, has_classes: bool, format_1: bool
) -> Mixture:
    """Mixes the sources by their weights, and holds out the evaluation fraction.

    `format_1` gives the split of runs of that format, which drew each row or block by itself.
    """
    if len(entries) == 1 and not spec.eval_fraction:
        return Mixture(entries[0], None, [entries[0].examples])
    random = np.random.RandomState(spec.seed or 0)  # unlike Generator's, its numbers stay the same in every release
    weights = [source.weight for source in spec.train_sources if source.weight]
    settings = ([entry.key for entry in entries], spec.eval_fraction, weights, spec.seed or 0, format_1)

    def stored(role: str, side: _Side) -> Entry:
        key = key_of(role, *settings)
        return cache.find(key) or cache.store(key, _selected(*side, cache), Tally())

    train = _whole(entries)
    evaluation = None
    if spec.eval_fraction:
        train, held_out = _split(entries, spec.eval_fraction, random, encoder, cache, has_classes, format_1)
        evaluation = stored("eval", held_out)
    if weights:
        train = train._replace(times=_repeated(train.times, weights, random))
    return Mixture(stored("train", train), evaluation, [int(counts.sum()) for counts in train.times])


def _whole(entries: Sequence[Entry]) -> _Side:
    return _Side(entries, [np.ones(entry.examples, dtype=np.int32) for entry in entries])


def _split(
    entries: Sequence[Entry],
    fraction: float,
    random: np.random.RandomState,
    encoder: Encoder,
    cache: Cache,
    has_classes: bool,
    format_1: bool,
) -> tuple[_Side, _Side]:
    """Gives the training side and the side that is held out."""
    origins = [origins_in([entry], cache) for entry in entries]
    hashes = [of_entry["hash"] for of_entry in origins]
    keeps_together = not format_1 and len(np.unique(np.concatenate(hashes))) < sum(map(len, hashes))
    if encoder.joins_rows and keeps_together:
        held_rows = held_out_rows(hashes, fraction, random)
        train = _joined_anew(entries, origins, [~held for held in held_rows], encoder, cache)
        return train, _joined_anew(entries, origins, held_rows, encoder, cache)
    if encoder.joins_rows:
        rows = [np.arange(entry.examples) for entry in entries]
    else:
        rows = [row_of_each_example(entry, cache) for entry in entries]
    if not keeps_together:
        sizes = [int(numbers[-1]) + 1 for numbers in rows]
        hashes = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    held = [of_rows[numbers] for of_rows, numbers in zip(held_out_rows(hashes, fraction, random), rows, strict=True)]
    if has_classes and not format_1:
        labels = np.concatenate([batch["label"].to_numpy() for entry in entries for batch in cache.batches(entry)])
        held = with_every_class_trained(held, hashes, labels)
    return _Side(entries, [(~of_entry).astype(np.int32) for of_entry in held]), _Side(entries, held)


def _joined_anew(
    entries: Sequence[Entry], origins: list[np.ndarray], chosen: list[np.ndarray], encoder: Encoder, cache: Cache
) -> _Side:
    """Makes blocks of the chosen documents alone, as a block of the whole source may hold those of both sides."""
    joined = []
    for entry, of_entry, is_chosen in zip(entries, origins, chosen, strict=True):
        key = key_of("documents", entry.key, np.packbits(is_chosen).tobytes().hex())
        tally = Tally()
        documents = documents_in(entry, of_entry, is_chosen, cache)
        joined.append(cache.find(key) or cache.store(key, encoder.finish(documents, tally), tally))
    return _whole(joined)


def _repeated(times: list[np.ndarray], weights: list[float], random: np.random.RandomState) -> list[np.ndarray]:
    """Repeats examples into the smallest mixture with these shares that leaves out none."""
    sizes = np.array([counts.sum() for counts in times])
    shares = np.array(weights) / max(weights)
    wanted = np.round(shares * (sizes / shares).max())
    if not wanted.sum() <= MOST_GROWTH * sizes.sum():
        raise JobError(
            f"with these weights, {sizes.sum():,} examples become {wanted.sum():,.0f}, more than {MOST_GROWTH} times "
            "as many: no row is left out, so small sources are repeated. Set a limit on the large sources."
        )
    repeated = []
    for counts, size, total in zip(times, sizes, wanted.astype(int), strict=True):
        passes, rest = divmod(total, size)
        repeated.append(counts * passes)
        repeated[-1][random.permutation(np.flatnonzero(counts))[:rest]] += 1
    return repeated


def _selected(entries: Sequence[Entry], times: Sequence[np.ndarray], cache: Cache) -> Iterator[pa.RecordBatch]:
    for entry, counts in zip(entries, times, strict=True):
        start = 0
        for batch in cache.batches(entry):
            indices = np.repeat(np.arange(len(batch)), counts[start : start + len(batch)])
            start += len(batch)
            for first in range(0, len(indices), _EXAMPLES_AT_ONCE):
                yield batch.take(indices[first : first + _EXAMPLES_AT_ONCE])
