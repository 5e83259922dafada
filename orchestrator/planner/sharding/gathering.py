"""Which weights ZeRO-3 holds whole at each moment. See DeepSpeed's `partitioned_param_coordinator.py`."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.planner.tracing.timeline import Timeline, Weight

_USES = ("use", "recompute")


class _Use(NamedTuple):
    fetched: int
    """Elements that are gathered for it."""
    present: int
    """Those, and the ones that are still there from earlier uses."""


@dataclass
class _Request:
    """Weights that are gathered ahead, in one block."""

    end: int
    """The number of the first use that it does not serve."""
    elements: int
    is_copied_out: bool
    """Weights that share a block are all copied out of it at the first use of any, and it stays until the last."""
    used: int = 0

    @property
    def held(self) -> int:
        """Counts its elements, without those of the present use."""
        if not self.used:
            return self.elements
        return self.elements - self.used + (self.elements if self.is_copied_out else 0)


def gathered_elements(
    timeline: Timeline, is_always_whole: Callable[[Weight], bool], bucket: int, from_peers: bool
) -> Iterator[tuple[int, int]]:
    """Yields the elements held in each interval, and at its opening. `bucket` is 0 where nothing is prefetched."""
    held = _prefetching(list(_uses(timeline, is_always_whole)), bucket, from_peers)
    during = 0
    for interval in timeline:
        if interval.opening in _USES:
            during, opening = next(held)
            yield during, opening
        else:
            yield during, during


def _uses(timeline: Timeline, is_always_whole: Callable[[Weight], bool]) -> Iterator[_Use]:
    """Frozen weights that were gathered for a recomputation stay until the backward pass has used them."""
    staying: dict[int, int] = {}
    previous = None
    for interval in timeline:
        if interval.opening == "layer":
            staying.clear()
        elif interval.opening in _USES:
            weights = interval.weights
            elements = sum(weight.elements for weight in weights if not is_always_whole(weight))
            is_there = staying.pop(id(weights), None) is not None or weights is previous
            yield _Use(0 if is_there else elements, elements + sum(staying.values()))
            if interval.opening == "recompute" and not any(weight.trains for weight in weights):
                staying[id(weights)] = elements
            previous = weights


def _prefetching(uses: list[_Use], bucket: int, from_peers: bool) -> Iterator[tuple[int, int]]:
    """Yields, for each use, what is held until the next one, and what is held while it takes its weights."""
    requests: deque[_Request] = deque()
    ahead = requested = 0
    for number, use in enumerate(uses):
        if number < ahead:
            requested -= use.fetched
            requests[0].used += use.fetched
        ahead = max(ahead, number + 1)
        opening = use.present + sum(request.held for request in requests)
        if requests and number + 1 == requests[0].end:
            requests.popleft()
        start = ahead
        new = 0
        while ahead < len(uses) and new < min(bucket, 2 * bucket - use.present - requested):
            new += uses[ahead].fetched
            ahead += 1
        if ahead > start:
            is_shared = new > max(later.fetched for later in uses[start:ahead])
            requests.append(_Request(ahead, new, is_copied_out=is_shared and from_peers))
            requested += new
        yield use.present + sum(request.held for request in requests), opening
