"""`zero: 0`: every rank holds everything. See `engine/backends/plain.py`."""

from collections.abc import Iterator

from orchestrator.engine.backends.plain import BUCKET_ELEMENTS
from orchestrator.planner.sharding.base import Sharding, Transient, Usage, arriving
from orchestrator.planner.tracing.timeline import Timeline


class Plain(Sharding):
    def resident(self) -> Usage:
        masters = self.master_itemsize * self.elements if self.upcasts else 0
        weights = self.weight_bytes + self.inventory.constant_bytes
        return Usage(weights=weights, optimizer=masters + self.inventory.state_bytes)

    def transient(self, timeline: Timeline, accumulating: bool) -> Iterator[Transient]:
        held = self.elements if accumulating else 0
        for arrived in arriving(timeline):
            held = min(held + arrived, self.elements)
            yield Transient(self.gradient_itemsize * held, 0, arrived * self._bytes_in_passing(accumulating))

    def update(self) -> Usage:
        flat_copies = min(self.elements, 2 * BUCKET_ELEMENTS) if self.plan.workers > 1 else 0
        copies = max(flat_copies, self.inventory.gradient_copies * self.largest)
        return Usage(gradients=self.gradient_itemsize * self.elements, buffers=self.gradient_itemsize * copies)

    def _bytes_in_passing(self, accumulating: bool) -> int:
        """Gives the bytes that each element of a new gradient takes until it is part of the sum."""
        if self.upcasts and accumulating and not self.device.adds_mixed_dtypes:
            return self.itemsize + self.gradient_itemsize
        return self.itemsize if self.upcasts or accumulating else 0


class Offloaded(Plain):
    """See `engine/backends/offloaded.py`."""

    def resident(self) -> Usage:
        return Usage(weights=super().resident().weights)

    def offloaded(self) -> Usage:
        return Usage(optimizer=super().resident().optimizer)

    def update(self) -> Usage:
        """The state of three parameters is on the device: one arrives, one is updated and one leaves."""
        master_itemsize = self.master_itemsize if self.upcasts else 0
        of_each = zip(self.inventory.state_bytes_of_each, self.trained, strict=True)
        sizes = [state + master_itemsize * elements for state, elements in of_each]
        visiting = 0
        released = 0  # each gradient is freed after its update
        for number, elements in enumerate(self.trained):
            visiting = max(visiting, sum(sizes[max(0, number - 1) : number + 2]) - released)
            released += self.gradient_itemsize * elements
        return super().update() + Usage(optimizer=visiting)
