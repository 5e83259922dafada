"""Random trees of examples, for property tests."""

import numpy as np
from hypothesis import strategies as st


@st.composite
def trees(draw, most=7):
    """Each example begins like an earlier one, for none, some or all of its tokens. All but the first may train."""
    sequences = [[]]
    for _ in range(draw(st.integers(1, most))):
        relative = draw(st.sampled_from(sequences))
        prefix = relative[: draw(st.integers(0, len(relative)))]
        sequences.append(prefix + draw(st.lists(st.integers(1, 4), min_size=max(0, 2 - len(prefix)), max_size=9)))
    examples = []
    for ids in sequences[1:]:
        middle = draw(st.lists(st.booleans(), min_size=len(ids) - 2, max_size=len(ids) - 2))
        examples.append({"input_ids": np.array(ids, np.int32), "trained": np.array([False, *middle, True])})
    return examples
