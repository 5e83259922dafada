"""Which of several evaluations is the best."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

CALL_SCORES = ("valid_call", "right_function", "right_arguments")
"""Those of generated answers, where tool calls are expected."""


class Goal(NamedTuple):
    score: str = "loss"
    higher_is_better: bool = False

    def cost(self, evaluation: Any) -> float:
        """Lower is better. A score that is missing or not finite is the worst."""
        value = getattr(evaluation, self.score, None)
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value


def by_merit(costs: Mapping[int, float]) -> list[int]:
    """Sorts steps by their costs, the best first. Of equal ones the earlier is the better."""
    return sorted(costs, key=lambda step: (costs[step], step))


def evaluations_since_best(costs: Mapping[int, float]) -> int:
    if not costs:
        return 0
    best = by_merit(costs)[0]
    return sum(step > best for step in costs)
