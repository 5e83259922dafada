"""Sequence packing: the examples of a micro-batch lie end to end, so only their sum counts against the budget."""

import numpy as np

from orchestrator.data.examples import Sizes


def packs(longest_first: list[int], lengths: np.ndarray, rows: int, budget: int) -> list[list[int]]:
    """Packs by first fit decreasing, with at most `rows` examples and `budget` tokens in a pack."""
    made: list[list[int]] = []
    room = np.full(len(longest_first), budget)
    for index in longest_first:
        has_room = room[: len(made)] >= lengths[index]
        if has_room.any():
            number = int(has_room.argmax())
        else:
            number = len(made)
            made.append([])
        made[number].append(index)
        room[number] -= lengths[index]
        if len(made[number]) >= rows:
            room[number] = -1
    return made


def hard_packs(sizes: Sizes, rows: int, budget: int) -> list[list[int]]:
    """Returns the packs that might need the most memory, the fullest first: the longest and the most trained."""
    lengths = sizes.unpadded
    # Alone, the longest would leave a gap that nothing fills.
    half_way = np.where(lengths <= budget // 2, lengths, 0)
    fills_a_pack = lengths * rows >= min(budget, rows * np.median(lengths))
    trained_share = np.where(fills_a_pack, sizes.weight / lengths, 0)
    orders = (lengths, half_way, trained_share)
    candidates = [_filled(np.argsort(-merit, kind="stable"), lengths, rows, budget) for merit in orders]

    def extents(indices: list[int]) -> tuple[int, ...]:
        return int(lengths[indices].sum()), int(lengths[indices].max()), int(sizes.weight[indices].sum())

    kept: list[list[int]] = []
    for indices in sorted(candidates, key=extents, reverse=True):
        if not any(all(np.less_equal(extents(indices), extents(other))) for other in kept):
            kept.append(indices)
    return kept


def _filled(order: np.ndarray, lengths: np.ndarray, rows: int, budget: int) -> list[int]:
    """Takes examples in that order while they fit, and then the longest of the others that does."""
    count = max(1, min(rows, int(np.searchsorted(lengths[order[:rows]].cumsum(), budget, side="right"))))
    chosen = order[:count].tolist()
    others = order[count:]
    fitting = others[lengths[others] <= budget - lengths[chosen].sum()]
    if count < rows and len(fitting):
        chosen.append(int(fitting[lengths[fitting].argmax()]))
    return chosen
