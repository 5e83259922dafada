"""Current models at their real shapes, planned from their configs alone."""

import pytest

from benchmarks.current_models import answer_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "gpu", "pin"), [("qwen3-30b-a3b", "RTX4090", None), ("gpt-oss-20b", "V100-16GB", "none")]
)
def test_a_mixture_fits_a_small_card_with_its_weights_on_the_device(shared, name, gpu, pin):
    answer = answer_for(shared / "reference/architectures", name, gpu, pin)
    assert answer.fits and answer.plan.offload_parameters == "none", answer.reason
    assert answer.trainable_parameters > 50_000_000, "the experts are not adapted"


def test_a_hybrid_is_planned_nearly_as_fast_as_a_transformer_of_its_size(shared):
    folder = shared / "reference/architectures"
    hybrid, llama = (answer_for(folder, name, "RTX4090") for name in ("qwen3.5-9b-text", "llama-3.1-8b"))
    assert hybrid.estimated_step_seconds < 1.5 * llama.estimated_step_seconds
