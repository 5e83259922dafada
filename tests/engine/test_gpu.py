"""The rule on CUDA or ROCm, on one GPU and, where there are two, on both."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from tests.support.ranks import assign, checkpoint_of, train_all, train_here
from tests.support.reference import reference_curve

pytestmark = pytest.mark.gpu

TOLERANCE = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 4e-3}


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("adapter", [None, {"type": "lora", "rank": 4}], ids=["full", "lora"])
def test_every_plan_follows_the_plain_loop_and_resumes(tiny_job, tiny_rows, precision, adapter):
    plans = [{"zero": 0}, {"zero": 0, "micro_batch": 1, "recompute": 1.0}, {"zero": 0, "packing": True}]
    plans.append({"zero": 0, "packing": True, "share_prefixes": True})
    if importlib.util.find_spec("deepspeed"):
        offload = {"offload_optimizer": "cpu"}
        plans += [{"zero": 1, **offload}, {"zero": 2}, {"zero": 3}, {"zero": 3, **offload, "offload_parameters": "cpu"}]
    changes = {
        "adapter": adapter,
        "train.precision": precision,
        "output.checkpoint_every": 2,
        "output.eval_generate": 2,
    }
    cases = [{**plan, "workers": workers} for plan in plans for workers in {1, min(2, torch.cuda.device_count())}]
    expected = reference_curve(tiny_job({"adapter": adapter}), tiny_rows["train"])
    first = train_all({index: assign(tiny_job(changes), **case) for index, case in enumerate(cases)}, "cuda")
    again = {
        index: replace(assign(tiny_job(changes), **case), resume_from=checkpoint_of(first[(index + 1) % len(cases)], 2))
        for index, case in enumerate(cases)
    }
    for index, outcome in train_all(again, "cuda").items():
        assert first[index].curve == pytest.approx(expected, rel=TOLERANCE[precision]), cases[index]
        assert outcome.curve == pytest.approx(expected[2:4] + expected[6:], rel=TOLERANCE[precision]), cases[index]


@pytest.mark.parametrize(
    ("task", "family"),
    [
        *((task, family) for task in ("classification", "multiple_choice", "dpo") for family in ("llama", "t5")),
        *((task, "llama") for task in ("kto", "reward", "regression", "multi_label", "distill")),
        ("classification", "bert"),
        ("focal", "llama"),
        *(("sft", family) for family in ("gpt2", "t5", "mixtral", "mamba", "mamba2", "hgrn_bit")),
    ],
)
def test_each_task_and_family_learns_what_it_does_on_the_cpu(tiny_job, task_job, task, family):
    def job():
        return tiny_job({}, family) if task == "sft" else task_job(task, {}, family)

    expected = train_here(assign(job(), kernels="reference")).curve
    outcome = train_here(
        assign(job(), packing=family not in ("t5", "bart", "bert") and task != "focal"), torch.device("cuda", 0)
    )
    # HGRN-Bit rounds its activations, which turns a rounding error into a whole step now and then.
    assert outcome.curve == pytest.approx(expected, rel=1e-2 if family == "hgrn_bit" else 1e-3)
