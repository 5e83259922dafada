"""Runs in the caller's own process, as in a notebook."""

import pytest

from tests.support.command import curve


def test_one_zero_run_can_follow_another(tiny_job, train):
    first, second = (train(tiny_job({"plan.zero": stage, "data.eval": None})) for stage in (1, 2))
    assert curve(second.metrics) == pytest.approx(curve(first.metrics), rel=1e-4)
