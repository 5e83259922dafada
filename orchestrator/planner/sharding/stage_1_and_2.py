"""ZeRO stages 1 and 2: whole weights, and one shard of the flattened state. See DeepSpeed's `stage_1_and_2.py`."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from orchestrator.planner.sharding.base import FP64_BYTES, Sharding, Transient, Usage, arriving, buckets, largest_of
from orchestrator.planner.tracing.timeline import Timeline


class _FlatPartition(Sharding):
    @property
    def offloads(self) -> bool:
        return self.plan.offload_optimizer != "none"

    def resident(self) -> Usage:
        weights = self.weight_bytes + self.inventory.constant_bytes
        if self.offloads:
            return Usage(weights, buffers=self.itemsize * self.largest)
        return Usage(weights, optimizer=self.master_itemsize * self.shard + self.shard_state_bytes)

    def offloaded(self) -> Usage:
        if not self.offloads:
            return Usage()
        gradient_copies = 2 if self.plan.zero == 2 and not self.upcasts else 1  # the sum then has a buffer of its own
        return Usage(
            gradients=self.pinned(self.gradient_itemsize * self.shard) * gradient_copies,
            optimizer=self.pinned(self.master_itemsize * self.shard) + self.shard_state_bytes,
            buffers=self.pinned(self.itemsize * self.shard) + self.pinned(self.itemsize * self.largest),
        )

    def setup(self) -> Usage:
        """The weights that train are copied into one flat tensor, and then this rank's shard of that."""
        shard_bytes = self.itemsize * self.shard
        if not self.offloads:
            shard_bytes += self.master_itemsize * self.shard
        return super().setup() + Usage(buffers=max(self.itemsize * self.elements, shard_bytes))

    @cached_property
    def overlapping(self) -> list[int]:
        """Gives, for each rank, the elements of all parameters that reach into its shard."""
        totals = [0] * self.plan.workers
        for elements, end in zip(self.trained, accumulate(self.trained), strict=True):
            for rank in range((end - elements) // self.shard, (end - 1) // self.shard + 1):
                totals[rank] += elements
        return totals

    def own_gradients(self, overlapping: int) -> int:
        """Upcast gradients are cut to the rank's shard. Otherwise it keeps whole ones, unless it offloads them."""
        if self.upcasts:
            return self.gradient_itemsize * self.shard
        return 0 if self.offloads else self.gradient_itemsize * overlapping

    def update(self) -> Usage:
        norm = FP64_BYTES * min(self.largest, self.shard)
        if self.upcasts:
            scratch = norm
        elif self.offloads:
            scratch = norm + self.itemsize * self.largest
        else:
            scratch = max(norm, self.gradient_itemsize * self.shard)  # they are flattened for the optimizer
        return Usage(gradients=self.own_gradients(max(self.overlapping)), buffers=scratch)


class Stage1(_FlatPartition):
    """Whole gradients are summed on each rank, and reduced once, at the step."""

    def transient(self, timeline: Timeline, accumulating: bool) -> Iterator[Transient]:
        held = self.elements if accumulating else 0
        bucket = self._bucket_bytes if accumulating else 0
        passing = 0  # the bytes that each element of a new gradient takes until it is part of the sum
        if self.upcasts or accumulating:
            passing += self.itemsize
        if self.upcasts and accumulating:
            passing += self.gradient_itemsize
        for arrived in arriving(timeline):
            if arrived:
                held = min(held + arrived, self.elements)
                bucket = self._bucket_bytes
            yield Transient(self.gradient_itemsize * held, bucket, bucket + passing * arrived)

    def update(self) -> Usage:
        """The first rank allocates its own gradients while it still has all the others."""
        capacity = self.inventory.buffers.reduce
        # A gradient that fits the bucket is freed on entering it, which makes up for the flat copy that is reduced.
        flat_copy = self.gradient_itemsize * self.largest if self.largest > capacity else 0
        reducing = Usage(
            gradients=self.gradient_itemsize * self.elements + self.own_gradients(self.overlapping[0]),
            buffers=self._bucket_bytes + flat_copy,
        )
        return largest_of([reducing, super().update()])

    @property
    def _bucket_bytes(self) -> int:
        return self.gradient_itemsize * self.inventory.buffers.reduce


class Stage2(_FlatPartition):
    """Gradients are reduced a bucket at a time during the backward pass."""

    def transient(self, timeline: Timeline, accumulating: bool) -> Iterator[Transient]:
        capacity = self.inventory.buffers.reduce
        own = self.own_gradients(max(self.overlapping))
        earlier = own if accumulating else 0
        new = 0 if self.upcasts and accumulating else own
        reduction = self.itemsize + (self.gradient_itemsize if self.upcasts else 0)  # a flat copy, then an upcast one

        def outside_the_bucket(elements: int) -> int:
            return self.itemsize * elements if elements > capacity else 0

        gradients = earlier
        bucket = 0
        for arrived, reduced, waiting in buckets(timeline, capacity):
            if arrived:
                bucket = self.itemsize * capacity
            if reduced:
                gradients = earlier + new
            at_opening = bucket + outside_the_bucket(reduced) + self.itemsize * arrived + reduction * reduced
            yield Transient(gradients, bucket + outside_the_bucket(waiting), at_opening)
