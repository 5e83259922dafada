"""`plan.share_prefixes`: ranks and micro-batches keep examples together that begin alike."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.data.examples import Sizes, sequences_of
from orchestrator.data.packing import first_fit
from orchestrator.data.prefix_tree import in_tree_order


class _Pack(NamedTuple):
    indices: list[int]
    tokens: int


@dataclass(frozen=True)
class SortedExamples:
    """Examples in the order of their first sequences' tokens. Each array has one entry for each."""

    indices: np.ndarray
    tokens: np.ndarray
    """What it takes to compute the example alone, with its own sequences in a tree."""
    common: np.ndarray
    """How many first tokens it has in common with the example before it."""

    @classmethod
    def of(cls, indices: Sequence[int], sizes: Sizes) -> "SortedExamples":
        given = np.array(indices)
        if sizes.example_at is None:  # `plan` has assumed the lengths
            return cls(given, sizes.unpadded[given], np.zeros_like(given))
        examples = [sequences_of(sizes.example_at(index)) for index in indices]
        tokens = np.array([sum(map(len, sequences)) - in_tree_order(sequences)[1].sum() for sequences in examples])
        order, common = in_tree_order([sequences[0] for sequences in examples])
        return cls(given[order], tokens[order], common)

    @property
    def computed_tokens(self) -> int:
        """An upper bound: the later answers of one example may also begin like those of another."""
        return int(self.tokens.sum() - self.common.sum())

    def shares(self, workers: int) -> list["SortedExamples"]:
        """Splits them among the ranks, in whichever of two ways leaves the busiest rank less to compute.

        Cutting the order into pieces suits a few large families of examples, and dealing suits many small ones.
        """
        pieces = [piece.tolist() for piece in np.array_split(np.arange(len(self.indices)), workers)]
        ways = [[self._only(share) for share in way] for way in (self._dealt(workers), pieces)]
        return min(ways, key=lambda shares: max(share.computed_tokens for share in shares))

    def packs(self, rows: int, budget: int) -> list[list[int]]:
        """Packs from the leaves of the tree to its root, so that the nearest relatives are joined first."""
        open_forks: list[tuple[int, list[_Pack]]] = []  # each with its depth, and the packs of its branches so far
        for index, tokens, next_depth in zip(self.indices, self.tokens, [*self.common[1:], -1], strict=False):
            packs = [_Pack([int(index)], int(tokens))]
            while open_forks and open_forks[-1][0] > next_depth:
                depth, siblings = open_forks.pop()
                packs = _joined(siblings + packs, depth, rows, budget)
            if open_forks and open_forks[-1][0] == next_depth:
                open_forks[-1][1].extend(packs)
            else:
                open_forks.append((int(next_depth), packs))
        return [pack.indices for _, packs in open_forks for pack in packs]

    def _only(self, places: list[int]) -> "SortedExamples":
        places = sorted(places)
        common = np.zeros(len(places), np.int64)
        common[1:] = [self.common[earlier + 1 : later + 1].min() for earlier, later in pairwise(places)]
        return SortedExamples(self.indices[places], self.tokens[places], common)

    def _dealt(self, workers: int) -> list[list[int]]:
        """Deals each family, the largest first, to the rank with the least work among those that lack examples."""
        most = math.ceil(len(self.indices) / workers)
        families = sorted(self._families(most, self.computed_tokens / workers), key=self._added_tokens, reverse=True)
        shares: list[list[int]] = [[] for _ in range(workers)]
        waiting = [(0, rank) for rank in range(workers)]
        for family in families:
            while family:
                work, rank = heapq.heappop(waiting)
                room = most - len(shares[rank])
                taken, family = family[:room], family[room:]
                shares[rank] += taken
                if len(shares[rank]) < most:
                    heapq.heappush(waiting, (work + self._added_tokens(taken), rank))
        return shares

    def _families(self, most_examples: int, most_tokens: float) -> Iterator[range]:
        """Yields the largest subtrees within these limits, as ranges of places."""
        unsplit = [range(len(self.indices))]
        while unsplit:
            family = unsplit.pop()
            if len(family) == 1 or (len(family) <= most_examples and self._added_tokens(family) <= most_tokens):
                yield family
                continue
            depths = self.common[family.start + 1 : family.stop]
            cuts = family.start + 1 + np.flatnonzero(depths == depths.min())
            unsplit += [range(start, stop) for start, stop in pairwise([family.start, *cuts, family.stop])]

    def _added_tokens(self, family: range) -> int:
        """Leaves out the prefix that it has in common with its nearest relatives, which most ranks compute anyway."""
        start, stop = family.start, family.stop
        inherited = max([self.common[start], *self.common[stop : stop + 1]])
        return int(self.tokens[start:stop].sum() - self.common[start + 1 : stop].sum() - inherited)


def _joined(packs: list[_Pack], depth: int, rows: int, budget: int) -> list[_Pack]:
    """Joins packs whose examples all have their first `depth` tokens in common."""
    packs = sorted(packs, key=lambda pack: -pack.tokens)
    beyond = [pack.tokens - depth for pack in packs]
    joined = []
    for numbers in first_fit(beyond, [len(pack.indices) for pack in packs], rows, budget - depth):
        indices = [index for number in numbers for index in packs[number].indices]
        joined.append(_Pack(indices, depth + sum(beyond[number] for number in numbers)))
    return joined
