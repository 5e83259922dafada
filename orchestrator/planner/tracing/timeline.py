"""What a pass does to memory, cut at the moments where a backend acts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn


class Weight(NamedTuple):
    """The size of one parameter."""

    elements: int
    itemsize: int
    trains: bool

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "Weight":
        return cls(parameter.numel(), parameter.element_size(), parameter.requires_grad)

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


Opening = Literal["start", "layer", "use", "backward", "recompute", "gradient", "end"]
"""The moments of a pass at which a backend may act."""


@dataclass(slots=True)
class Interval:
    """The time from one `Opening` to the next. Bytes are counted from its start, so it can be repeated elsewhere."""

    opening: Opening
    """`use`, `recompute`: a module is about to need `weights`. `gradient`: theirs is complete, and leaves the count."""
    weights: tuple[Weight, ...] = ()
    rise: int = 0
    """The most by which live tensors grow."""
    change: int = 0
    flops: int = 0
    traffic: int = 0
    """Bytes that kernels read and write."""
    kernels: int = 0
    traffic_of_products: int = 0
    """The part of that which belongs to large matrix products. They read and write while they compute."""
    offloaded: int = 0
    """Bytes of activations that leave the device, in whole blocks."""
    storages: list[tuple[int, int]] = field(default_factory=list)
    """In order, a number for each storage that is made or freed, and its bytes. They are negative when it is freed."""


Timeline = Sequence[Interval]


def peak_activation_bytes(timeline: Iterable[Interval]) -> int:
    """Gives the most that the pass's own tensors take at once, without anything that a backend holds."""
    level = peak = 0
    for interval in timeline:
        peak = max(peak, level + interval.rise)
        level += interval.change
    return peak
