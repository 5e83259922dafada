"""The tree that sequences form by their common first tokens. A row then holds each node once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np


def in_tree_order(sequences: Sequence[np.ndarray]) -> tuple[list[int], np.ndarray]:
    """Sorts sequences so that those with a common prefix are neighbours.

    Returns their numbers in that order, and how many first tokens each has in common with the one before it.
    """
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())
    common = [_common_tokens(sequences[earlier], sequences[later]) for earlier, later in pairwise(order)]
    return order, np.array([0, *common])


def _common_tokens(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class PrefixTree(NamedTuple):
    """The row holds the rest of each sequence, its branch, in the order of the sequences."""

    shared: np.ndarray
    """[sequences]: how many first tokens of each lie in the branches of others."""
    places: np.ndarray
    """[tokens of all sequences, end to end]: where each is in the row."""

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "PrefixTree":
        lengths = np.array([len(sequence) for sequence in sequences])
        return cls._chained(lengths, *in_tree_order(sequences))

    @classmethod
    def made_up(cls, lengths: np.ndarray, nodes: int) -> "PrefixTree":
        """Gives a tree with so many nodes, as far as these lengths allow, whatever their tokens are.

        No tree of them within that limit needs more memory, as it keeps their ends, where the trained tokens are.
        """
        order = np.argsort(-lengths, kind="stable")
        longest, others = lengths[order[0]], lengths[order[1:]]
        room = np.clip(nodes - longest, 0, others.sum())
        branches = np.diff(others.cumsum() * room // max(1, others.sum()), prepend=0)
        return cls._chained(lengths, order.tolist(), np.array([0, *(others - branches)]))

    @classmethod
    def _chained(cls, lengths: np.ndarray, order: list[int], common: np.ndarray) -> "PrefixTree":
        """Each sequence takes its first tokens from the one before it in `order`."""
        shared = np.zeros(len(lengths), np.int64)
        shared[order] = common
        edges = np.cumsum([0, *(lengths - shared)])
        paths = {}
        path = np.zeros(0, np.int64)
        for number in order:
            path = np.concatenate([path[: shared[number]], np.arange(edges[number], edges[number + 1])])
            paths[number] = path
        return cls(shared, np.concatenate([paths[number] for number in range(len(lengths))]))
