"""Runs whose Triton kernels, under the interpreter, learn what a plain PyTorch loop does."""

import pytest

from orchestrator.spec.events import Notice
from tests.support.interpreter import interpreted
from tests.support.ranks import assign, train_all, train_here
from tests.support.reference import reference_curve
from tests.support.tiny import write_rows

ROWS = [{"question": "ab" * n, "answer": "cde"[:n]} for n in (1, 3, 2, 1)]
NAMES = {"mamba": "Triton selective scan, Triton cross-entropy", "hgrn_bit": "Triton gated scan, Triton BitLinear"}


@pytest.fixture
def job(tiny_job, tiny_model, tmp_path, family):
    model = tiny_model(family, hidden_size=16, num_hidden_layers=1 if family == "mamba" else 2)
    data = {"data.train": str(write_rows(tmp_path / "rows.jsonl", ROWS)), "data.eval": None}
    return tiny_job({"model.path": str(model), "train.batch_size": 3, "train.steps": 3, **data})


def assert_learns_the_reference(outcome, job, family):
    assert outcome.curve == pytest.approx(reference_curve(job, ROWS), rel=1e-4)
    assert f"Kernels: {NAMES[family]}." in [notice.message for notice in outcome.of(Notice)]


# The interpreter computes an associative scan one element at a time.
@pytest.mark.parametrize("family", ["mamba", pytest.param("hgrn_bit", marks=pytest.mark.slow)])
@interpreted
def test_packed_and_recomputed(job, family):
    assert_learns_the_reference(train_here(assign(job, packing=True, recompute=0.5)), job, family)


@pytest.mark.slow
@pytest.mark.parametrize("family", NAMES)
@interpreted
def test_padded_on_two_zero_3_workers(job, family):
    (outcome,) = train_all({family: assign(job, workers=2, zero=3)}).values()
    assert_learns_the_reference(outcome, job, family)
