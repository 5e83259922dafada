"""ZeRO stages 1 and 2: whole weights, and one stretch of the flattened state. See DeepSpeed's `stage_1_and_2.py`."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from orchestrator.planner.sharding.base import DOUBLE, Beside, Sharding, Usage, arriving, buckets, largest_of
from orchestrator.planner.tracing.timeline import Timeline


class _FlatPartition(Sharding):
    @property
    def offloads(self) -> bool:
        return self.plan.offload_optimizer != "none"

    def resident(self) -> Usage:
        weights = self.weight_bytes + self.inventory.constant_bytes
        if self.offloads:
            return Usage(weights, buffers=self.itemsize * self.largest)
        return Usage(weights, optimizer=(self.inventory.master + self.inventory.moments) * self.shard)

    def offloaded(self) -> Usage:
        if not self.offloads:
            return Usage()
        sizes, summed_apart = self.inventory, self.plan.zero == 2 and not self.widens
        return Usage(
            gradients=self.pinned(sizes.gradient * self.shard) * (1 + summed_apart),
            optimizer=self.pinned(sizes.master * self.shard) + sizes.moments * self.shard,
            buffers=self.pinned(self.itemsize * self.shard) + self.pinned(self.itemsize * self.largest),
        )

    def setup(self) -> Usage:
        """The weights that train are copied into one flat tensor, and then this rank's stretch of that."""
        stretch = (self.itemsize + (0 if self.offloads else self.inventory.master)) * self.shard
        return super().setup() + Usage(buffers=max(self.itemsize * self.elements, stretch))

    @cached_property
    def overlapping(self) -> list[int]:
        """For each rank, the elements of all parameters that reach into its stretch."""
        totals = [0] * self.plan.workers
        for elements, end in zip(self.trained, accumulate(self.trained), strict=True):
            for rank in range((end - elements) // self.shard, (end - 1) // self.shard + 1):
                totals[rank] += elements
        return totals

    def own_gradients(self, overlapping: int) -> int:
        """Widened gradients are cut to the rank's stretch. Otherwise it keeps whole ones, unless it offloads them."""
        if self.widens:
            return self.inventory.gradient * self.shard
        return 0 if self.offloads else self.inventory.gradient * overlapping

    def update(self) -> Usage:
        norm = DOUBLE * min(self.largest, self.shard)
        if self.widens:
            scratch = norm
        elif self.offloads:
            scratch = norm + self.itemsize * self.largest
        else:
            scratch = max(norm, self.inventory.gradient * self.shard)  # they are flattened for the optimizer
        return Usage(gradients=self.own_gradients(max(self.overlapping)), buffers=scratch)


class Stage1(_FlatPartition):
    """Whole gradients are summed on each rank, and reduced once, at the step."""

    def beside(self, timeline: Timeline, accumulating: bool) -> Iterator[Beside]:
        size = self.inventory.gradient
        held, bucket = (self.elements, self._bucket_bytes) if accumulating else (0, 0)
        passing = (self.itemsize if self.widens or accumulating else 0) + (size if self.widens and accumulating else 0)
        for arrived in arriving(timeline):
            held, bucket = min(held + arrived, self.elements), self._bucket_bytes if arrived else bucket
            yield Beside(size * held, bucket, bucket + passing * arrived)

    def update(self) -> Usage:
        """The first rank makes room for its own gradients while it still has all the others."""
        size, capacity = self.inventory.gradient, self.inventory.buffers.reduce
        # A gradient that fits the bucket is freed on entering it, which makes up for the flat copy that is reduced.
        flat_copy = size * self.largest if self.largest > capacity else 0
        reducing = Usage(
            gradients=size * self.elements + self.own_gradients(self.overlapping[0]),
            buffers=self._bucket_bytes + flat_copy,
        )
        return largest_of([reducing, super().update()])

    @property
    def _bucket_bytes(self) -> int:
        return self.inventory.gradient * self.inventory.buffers.reduce


class Stage2(_FlatPartition):
    """Gradients are reduced a bucket at a time during the backward pass."""

    def beside(self, timeline: Timeline, accumulating: bool) -> Iterator[Beside]:
        capacity, own = self.inventory.buffers.reduce, self.own_gradients(max(self.overlapping))
        earlier, new = (own if accumulating else 0), (0 if self.widens and accumulating else own)
        reduction = self.itemsize + (self.inventory.gradient if self.widens else 0)  # a flat copy, then a wider one
        gradients, bucket = earlier, 0
        for arrived, reduced, waiting in buckets(timeline, capacity):
            bucket = self.itemsize * capacity if arrived else bucket
            gradients = earlier + new if reduced else gradients
            alone = [self.itemsize * elements if elements > capacity else 0 for elements in (waiting, reduced)]
            yield Beside(
                gradients, bucket + alone[0], bucket + alone[1] + self.itemsize * arrived + reduction * reduced
            )
