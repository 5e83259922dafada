"""Which rows an evaluation fraction holds out. Rows with the same text stay on one side."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import Cache, Entry
from orchestrator.data.examples import ORIGINS
from orchestrator.spec.errors import DataError


def held_out_rows(hashes: Sequence[np.ndarray], fraction: float, random: np.random.RandomState) -> list[np.ndarray]:
    """Marks about the same fraction of each source's rows, and at least one row. `hashes` tell duplicates."""
    sizes = [len(of_source) for of_source in hashes]
    if max(sizes) == 1:
        raise DataError("data.eval is a fraction, but there is only one example. Add data, or remove data.eval.")
    wanted = [min(round(fraction * size), size - 1) for size in sizes]
    if not any(wanted):
        wanted[sizes.index(max(sizes))] = 1
    _, groups = np.unique(np.concatenate(hashes), return_inverse=True)
    groups_of_sources = np.split(groups, np.cumsum(sizes)[:-1])
    is_held = np.zeros(groups.max() + 1, dtype=bool)
    is_decided = np.zeros_like(is_held)
    for of_source, count in zip(groups_of_sources, wanted, strict=True):
        shuffled = of_source[np.argsort(random.permutation(len(of_source)))]
        missing = count - int(is_held[of_source].sum())
        has_training_rows = bool((is_decided & ~is_held)[of_source].any())
        is_held[_drawn(shuffled[~is_decided[shuffled]], missing, has_training_rows)] = True
        is_decided[of_source] = True
    held = [is_held[of_source] for of_source in groups_of_sources]
    if not is_held.any() or any(of_source.all() for of_source in held):
        raise DataError(
            "data.eval is a fraction, but the rows of a source are all copies of one row, or of rows that are held "
            "out. Add other rows, or give data.eval a file of its own."
        )
    return held


def with_every_class_trained(held: list[np.ndarray], hashes: list[np.ndarray], labels: np.ndarray) -> list[np.ndarray]:
    """Gives back the first row, with its duplicates, of each class that would otherwise not be learned."""
    is_held, texts = np.concatenate(held), np.concatenate(hashes)
    classes, first_rows = np.unique(labels, return_index=True)
    is_untrained = ~np.isin(classes, labels[~is_held])
    still_held = is_held & ~np.isin(texts, texts[first_rows[is_untrained]])
    if not still_held.any():
        return held
    return np.split(still_held, np.cumsum([len(of_source) for of_source in held])[:-1])


def _drawn(shuffled: np.ndarray, count: int, may_take_all: bool) -> list[int]:
    """Draws the first groups of duplicates that have up to `count` rows in all or, if each has more, the smallest."""
    groups, firsts, sizes = np.unique(shuffled, return_index=True, return_counts=True)
    most = len(groups) if may_take_all else len(groups) - 1
    if count <= 0 or most <= 0:
        return []
    order = np.argsort(firsts)
    drawn = []
    for group, size in zip(groups[order], sizes[order], strict=True):
        if size <= count:
            drawn.append(group)
            count -= size
        if count == 0 or len(drawn) == most:
            break
    smallest = groups[order][sizes[order].argmin()]
    return drawn or [smallest]


def documents_in(entry: Entry, origins: np.ndarray, is_chosen: np.ndarray, cache: Cache) -> Iterator[pa.RecordBatch]:
    """Yields the chosen rows of an entry of blocks, each as one run of tokens again."""
    ids = np.empty(0, np.int32)  # the tokens that are not yet given out
    start = 0  # the row that they begin
    pending = None
    for batch in cache.batches(entry):
        begun = batch[ORIGINS].flatten()
        pending = begun if pending is None else pa.concat_arrays([pending, begun])
        ids = np.concatenate([ids, batch["input_ids"].flatten().to_numpy()])
        ends = np.cumsum(origins["tokens"][start : start + len(pending)])
        if start + len(pending) == len(origins) and len(ends) and ends[-1] == len(ids) + 1:
            ends[-1] -= 1  # no block holds a last end token that would stand alone
        edges = np.concatenate([[0], ends[ends <= len(ids)]]).astype(np.int32)
        whole = len(edges) - 1
        runs = pa.ListArray.from_arrays(edges, ids[: edges[-1]])
        yield pa.record_batch({"input_ids": runs, ORIGINS: pending[:whole]}).filter(is_chosen[start : start + whole])
        ids = ids[edges[-1] :]
        pending = pending[whole:]
        start += whole
