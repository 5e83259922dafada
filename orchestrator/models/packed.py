"""The layout of a packed row: examples laid end to end, which attention and recurrent layers must keep apart."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Packed:
    lengths: list[int]
    edges: Tensor
    """[examples + 1], on the device: where each example starts, and where the last one ends."""
    edges_on_cpu: Tensor
    continues: Tensor
    """[1, tokens], on the device: false at each example's first token."""
    positions: Tensor
    """[1, tokens], on the device: each token's position in its own example. Under sequence parallelism, only of this
    worker's tokens."""

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> "Packed":
        """Takes the examples' lengths on the CPU, so that nothing waits for the device."""
        edges = nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None].to(device, non_blocking=True)
        return cls(lengths.tolist(), edges.to(device, non_blocking=True), edges, positions > 0, positions)
