"""The replay of a pass through a GPU's caching allocator."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.planner.allocator import CachingAllocator, cached_bytes
from orchestrator.planner.tracing.timeline import Interval
from orchestrator.spec.units import MIB


def cached_mib(*changes):
    """Each change is a tensor's name and its MiB, which are negative where it is freed."""
    return cached_bytes([Interval("start", storages=[(name, size * MIB) for name, size in changes])]) / MIB


def test_freed_blocks_serve_smaller_tensors_and_never_a_larger_one():
    freed = [(0, 100), (1, 100), (0, -100), (1, -100)]
    assert cached_mib(*freed, (2, 60), (3, 40), (4, 100)) == 0
    assert cached_mib(*freed, (2, 200)) == 200


def test_the_parts_of_a_segment_join_again():
    assert cached_mib((0, 90), (0, -90), (1, 30), (2, 30), (3, 30), (1, -30), (3, -30), (2, -30), (4, 90)) == 0


def test_one_small_tensor_holds_a_large_segment():
    assert cached_mib((0, 100), (0, -100), (1, 20), (2, 100)) == 80


def test_tensors_of_a_few_mib_share_segments():
    assert cached_mib((0, 6), (1, 6), (2, 6), (3, 6)) == 16


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(MIB + 1, 64 * MIB), st.integers(0, 20)), max_size=60))
def test_live_blocks_never_overlap_and_a_freed_one_is_found_again(steps):
    allocator, alive = CachingAllocator(), {}
    for size, victim in steps:
        alive[allocator.allocate(size)] = size
        if victim < len(alive):
            address = list(alive)[victim]
            reserved = allocator.reserved
            allocator.free(address)
            size = alive.pop(address)
            allocator.free(allocator.allocate(size))
            assert allocator.reserved == reserved
        blocks = sorted(alive.items())
        assert all(start + size <= following for (start, size), (following, _) in pairwise(blocks))
        assert sum(alive.values()) <= allocator.reserved
