"""The layout of a packed row: examples laid end to end, which attention and recurrent layers must keep apart."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Packed:
    lengths: list[int]
    edges: Tensor
    """[examples + 1], int32, on the device: where each example starts, and where the last one ends."""
    continues: Tensor
    """[1, tokens], on the device: false at each example's first token."""
    positions: Tensor
    """[1, tokens], on the device: each token's position in its own example."""
    attend: "Attend"

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device, attend: "Attend") -> "Packed":
        """`lengths` are on the CPU, so that nothing waits for the device."""
        edges = nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device, non_blocking=True)
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None].to(device, non_blocking=True)
        return cls(lengths.tolist(), edges, positions > 0, positions, attend)


Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Packed, float, float | None], Tensor]
"""Queries, keys and values are [1, heads, tokens, width]; the result is [1, tokens, heads, width]."""
