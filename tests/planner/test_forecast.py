"""Predictions hold against real runs. `benchmarks.memory_cpu` has many more cases."""

import pytest

from tests.support.memory import MODELS, Case, measure


@pytest.mark.parametrize(
    "case",
    [
        Case("llama", "full", 0, 1, 1, 64, accumulation=2),
        Case("llama", "full", 2, 2, 1, 64),
        Case("t5", "full", 3, 2, 1, 64, recompute=0.5, task="multiple_choice"),
        Case("llama", "lora", 3, 2, 1, 64, keep_gathered=0.5),
        Case("llama", "lora", 0, 1, 1, 128, task="dpo"),
        Case("llama", "lora", 0, 1, 2, 128, task="classification", packing=True),
        Case("llama", "lora", 0, 1, 6, 128, accumulation=2, common_share=0.9),
    ],
    ids=lambda case: case.name,
)
def test_a_run_takes_what_was_predicted(case, tiny_model, tmp_path):
    result = measure(case, tiny_model(case.family, **MODELS[case.model]), tmp_path / "case")
    assert -0.01 <= result.error <= 0.10
