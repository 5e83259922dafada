"""Sequence packing: the examples of a micro-batch lie end to end, so only their sum counts against the budget."""

import numpy as np

from orchestrator.data.examples import Sizes


def packs(longest_first: list[int], lengths: np.ndarray, rows: int, budget: int) -> list[list[int]]:
    """Packs by first fit decreasing, with at most `rows` examples and `budget` tokens in a pack."""
    made = first_fit(lengths[longest_first].tolist(), [1] * len(longest_first), rows, budget)
    return [[longest_first[number] for number in numbers] for numbers in made]


def first_fit(tokens: list[int], examples: list[int], rows: int, budget: int) -> list[list[int]]:
    """Puts each item, of so many tokens and examples, into the first pack with room for it. Returns their numbers."""
    made: list[list[int]] = []
    free_tokens = np.full(len(tokens), budget)
    free_rows = np.full(len(tokens), rows)
    for item, (own_tokens, own_rows) in enumerate(zip(tokens, examples, strict=True)):
        has_room = (free_tokens[: len(made)] >= own_tokens) & (free_rows[: len(made)] >= own_rows)
        if has_room.any():
            number = int(has_room.argmax())
        else:
            number = len(made)
            made.append([])
        made[number].append(item)
        free_tokens[number] -= own_tokens
        free_rows[number] -= own_rows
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
