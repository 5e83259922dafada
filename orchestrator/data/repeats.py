"""Rows that occur twice: within the training data, or in evaluation as well."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import Cache, Entry
from orchestrator.data.examples import ORIGINS
from orchestrator.data.sources import Source

_ROWS_NAMED = 3
_ORIGIN = np.dtype(
    [("source", "i4"), ("file", "i4"), ("number", "i8"), ("hash", "u8"), ("rows", "i4"), ("tokens", "i4")]
)


class Repeats(NamedTuple):
    rows: int
    first: list[str]
    """The places of the first few."""
    examples: tuple[int, ...] = ()
    """Of an evaluation set, the indices of the examples that hold these rows."""

    def __str__(self) -> str:
        if not self.first:
            return f"{self.rows:,}"
        places = "; ".join(self.first)
        if self.rows > len(self.first):
            places += "; ..."
        return f"{self.rows:,} ({places})"


def origins_in(entries: Iterable[Entry], cache: Cache) -> np.ndarray:
    """Returns one item for each row that gave an example, with the index of its entry as `source`."""
    return np.concatenate(
        [_origins(batch, index) for index, entry in enumerate(entries) for batch in cache.batches(entry)]
    )


def _origins(batch: pa.RecordBatch, source: int) -> np.ndarray:
    stored = batch[ORIGINS].flatten()
    origins = np.empty(len(stored), _ORIGIN)
    origins["source"] = source
    for field in stored.type:
        origins[field.name] = stored.field(field.name).to_numpy()
    return origins


def row_of_each_example(entry: Entry, cache: Cache) -> np.ndarray:
    """Numbers the rows from 0, as one chat may have several examples. Not for blocks of joined rows."""
    begins_row = [batch[ORIGINS].value_lengths().to_numpy() > 0 for batch in cache.batches(entry)]
    return np.cumsum(np.concatenate(begins_row)) - 1


def duplicates(origins: np.ndarray, sources: Sequence[Source]) -> Repeats:
    """Finds the rows that repeat an earlier one."""
    is_repeat = np.ones(len(origins), dtype=bool)
    is_repeat[np.unique(origins["hash"], return_index=True)[1]] = False
    return Repeats(int(origins["rows"][is_repeat].sum()), _places(origins[is_repeat], sources))


def overlap(evaluation: Entry, source: Source | None, trained: np.ndarray, cache: Cache) -> Repeats:
    """Finds the evaluation rows whose text is among the `trained` origins. A fraction has no `source` to name."""
    origins = origins_in([evaluation], cache)
    is_seen = np.isin(origins["hash"], trained["hash"])
    if not is_seen.any():
        return Repeats(0, [])
    if not origins["tokens"].any():
        holds_seen = is_seen[row_of_each_example(evaluation, cache)]
    elif source:
        holds_seen = _blocks_with(is_seen, origins["tokens"], evaluation, cache)
    else:  # blocks that do not follow each other, of which only the rows that begin in them are known
        begun = np.concatenate([batch[ORIGINS].value_lengths().to_numpy() for batch in cache.batches(evaluation)])
        holds_seen = np.isin(np.arange(len(begun)), np.repeat(np.arange(len(begun)), begun)[is_seen])
    seen = origins[is_seen]
    places = _places(seen, [source]) if source else []
    return Repeats(int(seen["rows"].sum()), places, tuple(np.flatnonzero(holds_seen).tolist()))


def _blocks_with(is_chosen: np.ndarray, tokens: np.ndarray, entry: Entry, cache: Cache) -> np.ndarray:
    """Tells for each block whether any of its tokens comes from one of the chosen rows."""
    lengths = np.concatenate([batch["length"].to_numpy() for batch in cache.batches(entry)])
    block_ends = np.cumsum(lengths)
    row_ends = np.cumsum(tokens)
    first_rows = np.searchsorted(row_ends, block_ends - lengths, side="right")
    last_rows = np.searchsorted(row_ends, block_ends)
    chosen_before = np.concatenate([[0], np.cumsum(is_chosen)])
    return chosen_before[last_rows + 1] > chosen_before[first_rows]


def _places(origins: np.ndarray, sources: Sequence[Source]) -> list[str]:
    return [sources[row["source"]].describe((int(row["file"]), int(row["number"]))) for row in origins[:_ROWS_NAMED]]
