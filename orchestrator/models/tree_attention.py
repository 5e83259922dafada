"""Attention in a row that is a tree: each branch attends to its prefix and to itself.

A branch's keys and values are gathered for a block of its queries at a time. They are gathered again in the backward
pass, so memory grows with the tokens that are computed, and not with those that they stand for. Shapes are those of
`attention.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orchestrator.models.attention import AttentionOptions, attend_under_mask
from orchestrator.models.packed import Packed

_QUERIES_IN_A_BLOCK = 512


class Block(NamedTuple):
    """Some consecutive queries of one branch. They are the last of its keys."""

    queries: slice
    """Their places in the row."""
    keys: Tensor
    """The places in the row of all that any of them sees."""
    first_position: int
    """That of the first key, in its sequence."""
    options: AttentionOptions

    def mask(self) -> Tensor:
        """Gives [1, 1, queries, keys], true where a query sees a key."""
        keys = torch.arange(self.first_position, self.first_position + len(self.keys), device=self.keys.device)
        queries = keys[self.queries.start - self.queries.stop :, None]
        mask = keys <= queries
        if self.options.window:
            mask &= keys > queries - self.options.window
        if self.options.chunk:
            mask &= keys >= queries - queries % self.options.chunk
        return mask[None, None]


def blocks_of(packed: Packed, options: AttentionOptions) -> Iterator[Block]:
    """Yields them in the order of the row."""
    assert packed.paths
    row_start = path_start = 0
    for shared, length in zip(packed.paths.shared, packed.lengths, strict=True):
        for start in range(0, length, _QUERIES_IN_A_BLOCK):
            stop = min(start + _QUERIES_IN_A_BLOCK, length)
            first_seen = _first_seen_from(shared + start, options)
            keys = packed.paths.places[path_start + first_seen : path_start + shared + stop]
            yield Block(slice(row_start + start, row_start + stop), keys, first_seen, options)
        row_start += length
        path_start += shared + length


def _first_seen_from(position: int, options: AttentionOptions) -> int:
    if options.window:
        return max(0, position - options.window + 1)
    if options.chunk:
        return position - position % options.chunk
    return 0


def attend_in_tree(query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions) -> Tensor:
    """It serves every kind of attention on every device, at the price of computing it twice."""
    blocks = list(blocks_of(packed, options))
    queries = query.split([block.queries.stop - block.queries.start for block in blocks], dim=2)
    outputs = [
        checkpoint(_attend_block, block, own, key, value, use_reentrant=False, preserve_rng_state=options.dropout > 0)
        for block, own in zip(blocks, queries, strict=True)
    ]
    return torch.cat(outputs, dim=1)


def _attend_block(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (heads.index_select(2, block.keys) for heads in (key, value))
    return attend_under_mask(query, key, value, block.mask(), block.options)
