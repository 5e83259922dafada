"""One dtype policy under every plan, and steps that are not finite."""

import math

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import RunError
from orchestrator.engine.ranks import Ranks
from orchestrator.engine.worker import load_backend
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import Stepped
from tests.support.ranks import assign, checkpoint_of, on_ranks, stored_state, train_all, train_here
from tests.support.tiny import altered_copy, byte_tokenizer, write_rows

PLANS = {
    "zero0": {"zero": 0},
    "zero1": {"zero": 1},
    "zero1-offload": {"zero": 1, "offload_optimizer": "cpu"},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
    "zero3-offload": {"zero": 3, "offload_optimizer": "cpu"},
}


def test_gradients_add_up_in_fp32_and_small_updates_reach_the_masters(tiny_job, tmp_path):
    """Sixteen sixteenths of a bf16 gradient add up exactly in fp32, and not in bf16."""

    def job(rows):
        data = write_rows(tmp_path / f"{rows}.jsonl", [{"question": "abc", "answer": "cde"}] * rows)
        train = {"batch_size": rows, "steps": 1, "learning_rate": 1e-5, "max_grad_norm": 0, "precision": "bf16"}
        return tiny_job({"data.train": str(data), "data.eval": None, "train": train})

    single = stored_state(checkpoint_of(train_here(assign(job(1))), 1), "exp_avg")
    outcomes = train_all({name: assign(job(16), workers=2, micro_batch=1, **plan) for name, plan in PLANS.items()})
    for name, outcome in outcomes.items():
        checkpoint = checkpoint_of(outcome, 1)
        torch.testing.assert_close(stored_state(checkpoint, "exp_avg"), single, rtol=1e-5, atol=0, msg=name)
        master = stored_state(checkpoint, "weight")["model.norm.weight"]
        assert (master != 1).all() and (master.bfloat16() == 1).all(), name


def _buffer_dtypes(device, assignments):
    dtypes = []
    for each in assignments:
        backend = load_backend(ModelLoader(each.job, print), each.job, each.plan, Ranks.of_process_group(device))
        dtypes.append(backend.network.model.model.rotary_emb.inv_freq.dtype)
        backend.close()
    return dtypes


def test_rotary_frequencies_stay_fp32(tiny_job):
    assignments = [
        assign(tiny_job({"train.precision": half}), **plan) for half in ("bf16", "fp16") for plan in PLANS.values()
    ]
    assert on_ranks(1, _buffer_dtypes, assignments) == [[torch.float32] * len(assignments)]


def test_an_fp16_overflow_repeats_the_step_at_a_lower_scale(tiny_job, tmp_path):
    data = write_rows(tmp_path / "short.jsonl", [{"question": letter, "answer": "a"} for letter in "abc"])
    changes = {"data.train": str(data), "data.eval": None, "train.batch_size": 1}
    expected = train_here(assign(tiny_job(changes))).curve
    outcomes = train_all(
        {
            name: assign(tiny_job({**changes, "train.precision": "fp16"}), workers=2, **plan)
            for name, plan in PLANS.items()
        }
    )
    for name, outcome in outcomes.items():
        progress = checkpoint_of(outcome, 4).manifest.progress
        assert progress.loss_scale < 2**16 and progress.updates == 4, name
        assert outcome.curve == pytest.approx(expected, rel=4e-3), name


@pytest.fixture
def poisoned(tiny_job, tiny_model, tmp_path):
    """Jobs on a model for which the letter z gives NaN."""

    def poison(weights):
        weights["model.embed_tokens.weight"][byte_tokenizer().encode("z")] = torch.nan

    model = altered_copy(tiny_model(tie_word_embeddings=False), tmp_path / "model", poison)

    def job(questions, **changes):
        data = write_rows(
            tmp_path / f"{questions}.jsonl", [{"question": letter, "answer": "ab"} for letter in questions]
        )
        fixed = {"model.path": model, "adapter": "lora", "data.train": str(data), "data.eval": None}
        return tiny_job({**fixed, "train.batch_size": 2, **{f"train.{key}": value for key, value in changes.items()}})

    return job


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_that_is_not_finite_is_counted_and_not_applied(poisoned, precision):
    outcomes = train_all(
        {name: assign(poisoned("abcz", precision=precision), workers=2, **plan) for name, plan in PLANS.items()}
    )
    for name, outcome in outcomes.items():
        steps = outcome.of(Stepped)
        assert sum(step.skipped for step in steps) == 2, (name, outcome.error)
        assert all(step.skipped != math.isfinite(step.loss) for step in steps), name
        assert checkpoint_of(outcome, 4).manifest.progress.updates == 2, name
        saved = load_file(f"{outcome.assignment.job.output.path}/model/adapter_model.safetensors")
        assert all(tensor.isfinite().all() for tensor in saved.values()), name


def test_many_such_steps_in_a_row_stop_the_run_with_the_cause(poisoned):
    outcome = train_here(assign(poisoned("zz", steps=50)))
    assert isinstance(outcome.error, RunError)
    assert "loss was not finite in 10 steps in a row" in str(outcome.error)
    assert len(outcome.of(Stepped)) == 10
