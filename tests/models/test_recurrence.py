import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.models.families.recurrence import carry_


@given(st.integers(1, 90), st.booleans(), st.sampled_from([3, 2**13]))
def test_it_equals_a_loop_at_any_length_in_both_directions(length, backwards, width):
    generator = torch.Generator().manual_seed(length)
    links, values = (torch.rand(rows, width, generator=generator) for rows in (length - 1, length))
    links[links < 0.1] = 0
    expected = list(values.clone())
    for t in reversed(range(length - 1)) if backwards else range(length - 1):
        source, target = (t + 1, t) if backwards else (t, t + 1)
        expected[target] = expected[target] + links[t] * expected[source]
    carry_(links, values, backwards)
    torch.testing.assert_close(values, torch.stack(expected))
