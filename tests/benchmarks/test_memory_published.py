"""The planner against memory figures that others have published."""

import pytest

from benchmarks import memory_published


@pytest.mark.slow
def test_published_figures_and_fits(shared, capsys):
    reference = shared / "reference"
    rows = memory_published.read_rows(reference / "published_memory.jsonl")
    errors = memory_published.print_errors(rows, reference / "architectures")
    assert len(errors) >= 12
    assert memory_published.median_error([error.plain for error in errors]) <= 0.061
    assert min(error.with_margin for error in errors) >= -0.05
    assert memory_published.print_plans(rows, reference / "architectures") == []
