"""Which weights ZeRO-3 holds whole at each moment. See DeepSpeed's `partitioned_param_coordinator.py`."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from orchestrator.planner.tracing.timeline import Timeline, Weight

_USES = ("use", "recompute")


class _Use(NamedTuple):
    fetched: int
    """Elements that are gathered for it."""
    present: int
    """Those, and the ones that are still there from earlier uses."""


class _Request(NamedTuple):
    """Weights that are gathered ahead, in one block."""

    end: int
    """The number of the first use that it does not serve."""
    elements: int


def gathered_elements(
    timeline: Timeline, is_always_whole: Callable[[Weight], bool], bucket: int, from_peers: bool, on_gpu: bool
) -> Iterator[tuple[int, int]]:
    """For each stretch: those held during it, and at its opening. `bucket` is 0 where nothing is prefetched."""
    held = _prefetching(list(_uses(timeline, is_always_whole)), bucket, from_peers, on_gpu)
    settled = 0
    for stretch in timeline:
        if stretch.opening in _USES:
            settled, in_flight, opening = next(held)
            yield settled + in_flight, opening
        else:
            yield settled, settled


def _uses(timeline: Timeline, is_always_whole: Callable[[Weight], bool]) -> Iterator[_Use]:
    """Frozen weights that were gathered for a recomputation stay until the backward pass has used them."""
    staying: dict[int, int] = {}
    previous = None
    for stretch in timeline:
        if stretch.opening == "layer":
            staying.clear()
        elif stretch.opening in _USES:
            weights = stretch.weights
            elements = sum(weight.elements for weight in weights if not is_always_whole(weight))
            is_there = staying.pop(id(weights), None) is not None or weights is previous
            yield _Use(0 if is_there else elements, elements + sum(staying.values()))
            if stretch.opening == "recompute" and not any(weight.trains for weight in weights):
                staying[id(weights)] = elements
            previous = weights


def _prefetching(uses: list[_Use], bucket: int, from_peers: bool, on_gpu: bool) -> Iterator[tuple[int, int, int]]:
    """For each use: what it holds, gloo's copy of what is in flight, and what waiting for its weights takes."""
    requests: deque[_Request] = deque()
    ahead = requested = 0
    copies = from_peers and not on_gpu
    for number, use in enumerate(uses):
        opening = use.present + sum(request.elements for request in requests)
        if number < ahead:
            requested -= use.fetched
            if requests[0].elements == use.fetched or not from_peers:
                opening -= use.fetched  # a weight that came alone is not copied out of its block
            if number + 1 == requests[0].end:
                requests.popleft()
        else:
            ahead, opening = number + 1, opening + use.fetched * copies
        start, new = ahead, 0
        while ahead < len(uses) and new < min(bucket, 2 * bucket - use.present - requested):
            new, ahead = new + uses[ahead].fetched, ahead + 1
        if ahead > start:
            requests.append(_Request(ahead, new))
            requested += new
        yield use.present + sum(request.elements for request in requests), new * copies, opening
