"""What the arithmetic of all backends has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from orchestrator.engine.backends.zero_config import Buffers
from orchestrator.planner.tracing.timeline import Timeline, Weight
from orchestrator.spec.plan import Plan

DOUBLE = 8  # DeepSpeed takes a gradient's norm from an fp64 copy


@dataclass(frozen=True)
class Inventory:
    """A model's parameters, and the bytes that training keeps for each element of those that train."""

    weights: tuple[Weight, ...]
    buffers: Buffers
    constant_bytes: int
    """Tensors that are no parameters, and are never sharded."""
    overflows: bool
    """Whether it trains in fp16."""
    gradient: int = 4
    master: int = 4
    moments: int = 8
    factored_bytes: int = 0
    """All of Adafactor's moments, which it has in place of those: of a matrix, one row and one column."""

    @classmethod
    def of(cls, model: nn.Module, factored: bool = False) -> "Inventory":
        constants = sum(buffer.nbytes for buffer in model.buffers())
        overflows = any(weight.dtype == torch.float16 for weight in model.parameters())
        inventory = cls(tuple(map(Weight.of, model.parameters())), Buffers.for_model(model), constants, overflows)
        shapes = [weight.shape for weight in model.parameters() if weight.requires_grad]
        elements = sum(it[:-2].numel() * sum(it[-2:]) for it in shapes)
        return replace(inventory, moments=0, factored_bytes=4 * elements) if factored else inventory

    @cached_property
    def trained(self) -> list[int]:
        """The elements of each weight that trains."""
        return [weight.elements for weight in self.weights if weight.trains]

    @cached_property
    def trained_elements(self) -> int:
        return sum(self.trained)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @cached_property
    def itemsize(self) -> int:
        return next(weight.itemsize for weight in self.weights if weight.trains)


@dataclass(frozen=True)
class Usage:
    """Bytes of live tensors at one moment."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    buffers: int = 0
    """Copies on their way somewhere: buckets, gathered weights."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{part: size + getattr(other, part) for part, size in vars(self).items()})


def largest_of(usages: Iterable[Usage]) -> Usage:
    return max(usages, key=lambda usage: usage.total)


class Beside(NamedTuple):
    """What a backend holds in one stretch of a timeline, beyond what it always holds."""

    gradients: int = 0
    buffers: int = 0
    opening_buffers: int = 0
    """In place of `buffers`, while it acts on the stretch's opening."""


class Sharding(ABC):
    """All figures are those of the fullest rank."""

    def __init__(self, inventory: Inventory, plan: Plan, on_gpu: bool) -> None:
        self.inventory, self.plan, self.on_gpu = inventory, plan, on_gpu
        self.trained, self.elements, self.largest = (
            inventory.trained,
            inventory.trained_elements,
            max(inventory.trained),
        )
        self.shard = math.ceil(self.elements / plan.workers)
        self.itemsize, self.weight_bytes = inventory.itemsize, inventory.weight_bytes
        self.widens = self.itemsize < inventory.gradient
        """Whether gradients are summed in a wider type than they are computed in."""

    @abstractmethod
    def resident(self) -> Usage:
        """On the device between steps."""

    def offloaded(self) -> Usage:
        """In the host's RAM, at its fullest."""
        return Usage()

    @abstractmethod
    def beside(self, timeline: Timeline, accumulating: bool) -> Iterator[Beside]:
        """One for each stretch. When `accumulating`, an earlier micro-batch has left its gradients."""

    @abstractmethod
    def update(self) -> Usage:
        """On the device during the optimizer's step, beyond what is resident."""

    def in_all_pools(self, timeline: Timeline, fullest: Usage) -> int:
        """A GPU keeps a pool of blocks for each stream. This is the sum of their peaks, in a pass with this peak."""
        return fullest.total

    def setup(self) -> Usage:
        """All that is on the device while the backend takes over the loaded weights."""
        return Usage(weights=self.resident().weights)

    def kept_of(self, weight: Weight) -> int:
        """The bytes that stay on the device when this weight has been loaded."""
        return weight.nbytes

    def saving(self) -> Usage:
        """On the device while the model is written, beyond what is resident."""
        return Usage()

    def fullest(self, timeline: Timeline, accumulating: bool = False) -> Usage:
        """The device at the peak of a pass."""
        level, peak = 0, (0, 0, 0)
        for stretch, held in zip(timeline, self.beside(timeline, accumulating), strict=True):
            opening = (held.gradients, level, held.opening_buffers)
            during = (held.gradients, level + stretch.rise, held.buffers)
            peak, level = max(peak, opening, during, key=sum), level + stretch.change
        return self.resident() + Usage(gradients=peak[0], activations=peak[1], buffers=peak[2])

    def pinned(self, size: int) -> int:
        """torch rounds each block of page-locked RAM up to a power of two."""
        return 2 ** (size - 1).bit_length() if self.on_gpu and size else size


def arriving(timeline: Timeline) -> Iterator[int]:
    """For each stretch, the elements of the gradient that opens it, or 0."""
    return (stretch.weights[0].elements if stretch.opening == "gradient" else 0 for stretch in timeline)


class Bucket(NamedTuple):
    """Elements of gradients at the opening of a stretch."""

    arrived: int
    reduced: int
    waiting: int


def buckets(timeline: Timeline, capacity: int) -> Iterator[Bucket]:
    """ZeRO reduces its bucket when the next gradient would not fit. One that is larger than the bucket waits alone."""
    waiting = 0
    for stretch, arrived in zip(timeline, arriving(timeline), strict=True):
        reduced = waiting if stretch.opening == "end" or (arrived and waiting + arrived > capacity) else 0
        waiting += arrived - reduced
        yield Bucket(arrived, reduced, waiting)
