"""What torch's caching allocator reserves on a GPU for a pass. See torch's `CUDACachingAllocator.cpp`.

It never joins two segments. So the blocks that the layers have freed are of no use for one larger tensor, such as the
logits, and what is reserved can be far more than what is ever alive at once.
"""

from bisect import bisect_left, insort
from collections import defaultdict

from orchestrator.planner.tracing.timeline import Timeline
from orchestrator.spec.units import MIB

_LARGEST_SMALL = MIB  # smaller tensors have a pool of their own, in which little is lost
_OWN_SEGMENT_FROM = 10 * MIB
_SHARED_SEGMENT = 20 * MIB
_SEGMENT_STEP = 2 * MIB


class CachingAllocator:
    """Best fit, with blocks that are split and joined again within their segment. A block is named by its address."""

    def __init__(self) -> None:
        self.reserved = 0
        self._end = 0
        self._sizes: dict[int, int] = {}
        self._free: list[tuple[int, int]] = []
        """The size and address of each free block, in order."""
        self._free_by_end: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        position = bisect_left(self._free, (size, 0))
        if position < len(self._free):
            _, address = self._free[position]
        else:
            address = self._new_segment(size)
        rest = self._take(address) - size
        if rest > _LARGEST_SMALL:
            self._give(address + size, rest)
            rest = 0
        self._sizes[address] = size + rest
        return address

    def free(self, address: int) -> None:
        size = self._sizes.pop(address)
        following = address + size
        if self._free_by_end.get(following + self._sizes.get(following, 0)) == following:
            size += self._take(following)
        if address in self._free_by_end:
            address = self._free_by_end[address]
            size += self._take(address)
        self._give(address, size)

    def _new_segment(self, size: int) -> int:
        size = _SHARED_SEGMENT if size < _OWN_SEGMENT_FROM else size + -size % _SEGMENT_STEP
        address = self._end + 1  # the gap keeps it from being joined to the last one
        self._end = address + size
        self.reserved += size
        self._give(address, size)
        return address

    def _give(self, address: int, size: int) -> None:
        self._sizes[address] = size
        self._free_by_end[address + size] = address
        insort(self._free, (size, address))

    def _take(self, address: int) -> int:
        size = self._sizes.pop(address)
        del self._free_by_end[address + size]
        del self._free[bisect_left(self._free, (size, address))]
        return size


def cached_bytes(timeline: Timeline) -> int:
    """Tells by how much the segments that a pass leaves reserved exceed the most that it has alive at once."""
    allocator = CachingAllocator()
    level = peak = 0
    alive: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by size: each tensor's name and address
    for interval in timeline:
        for name, change in interval.storages:
            if change > _LARGEST_SMALL:
                alive[change].append((name, allocator.allocate(change)))
                level += change
                peak = max(peak, level)
            elif -change > _LARGEST_SMALL and alive[-change]:
                allocator.free(_pop_like(alive[-change], name))
                level += change
    return allocator.reserved - peak


def _pop_like(tensors: list[tuple[int, int]], name: int) -> int:
    """A layer that stands for others frees tensors under their names in its own run, so the newest one stands in."""
    positions = (position for position in reversed(range(len(tensors))) if tensors[position][0] == name)
    return tensors.pop(next(positions, -1))[1]
