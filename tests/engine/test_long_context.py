"""Chunked MLPs, activation offload and sequence parallelism leave the curve, the scores and the answers as they are."""

import functools
from dataclasses import replace
from itertools import product

import pytest

from orchestrator import RunError
from orchestrator.spec.events import Evaluated, Stepped
from tests.support.published import PUBLISHED, save_published
from tests.support.ranks import assign, checkpoint_of, train_all, train_here
from tests.support.tasks import KEYS

LORA = {"adapter": {"type": "lora", "rank": 4}}
METHODS = {
    "full": {},
    "lora": LORA,
    "dora": {"adapter": {"type": "dora", "rank": 4}},
    "qlora": LORA | {"model.quantization": "nf4"},
    "mlp-alone": {"adapter": {"type": "lora", "rank": 4, "targets": ["up_proj"]}},
    "balanced": {"model.config": {"output_router_logits": True, "router_aux_loss_coef": 0.5}},
}
# Rows have 4 to 82 tokens, so ranks get different numbers of chunks, and most rows do not divide among the workers.
CHUNKED = {"mlp_chunk_tokens": 16}
OFFLOADED = CHUNKED | {"recompute": 1.0, "offload_activations": "nvme"}
SHARED = {"packing": True, "sequence_parallel": 2}
PLANS = {
    "chunked": CHUNKED,
    "on-disk": OFFLOADED,
    "in-ram": {"recompute": 1.0, "offload_activations": "cpu", "offload_optimizer": "cpu", "micro_batch": 2},
    "chunked-zero2": CHUNKED | {"workers": 2, "zero": 2, "micro_batch": 1},
    "chunked-zero3": CHUNKED | {"workers": 2, "zero": 3, "micro_batch": 1, "kernels": "reference"},
    "on-disk-zero3": OFFLOADED | {"workers": 2, "zero": 3, "packing": True},
    "shared": SHARED | {"workers": 2},
    "shared-zero1": SHARED | {"workers": 2, "zero": 1, "micro_batch": 1},
    "shared-on-disk-zero3": SHARED | OFFLOADED | {"workers": 2, "zero": 3, "micro_batch": 2},
    "two-groups-zero2": SHARED | {"workers": 4, "zero": 2, "micro_batch": 2},
    "more-workers-than-kv-heads": SHARED | {"workers": 4, "sequence_parallel": 4, "zero": 3, "micro_batch": 1},
}
RECURRENT = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "granitemoehybrid", "nemotron_h", "lfm2", "lfm2_moe", "falcon_h1")

# (model, task, method, plan)
QUICK = [
    ("llama", "sft", "full", "chunked-zero2"),
    ("llama", "sft", "lora", "in-ram"),
    ("llama", "sft", "mlp-alone", "chunked-zero3"),
    ("llama", "dpo", "lora", "shared"),
    ("llama", "classification", "full", "shared-zero1"),
    ("gpt_oss", "sft", "balanced", "shared-on-disk-zero3"),
]
SLOW = [
    *product(["llama"], ["sft"], ["full", "qlora"], PLANS),
    *product(["llama"], ["sft"], ["dora"], ["on-disk-zero3"]),
    *product(["llama"], KEYS, ["full", "lora"], ["shared-on-disk-zero3"]),
    *product(["llama"], KEYS, ["lora"], ["two-groups-zero2"]),
    *product(["t5", "gpt2"], ["sft"], ["full"], ["on-disk", "chunked-zero3"]),
    *product([name for name in PUBLISHED if name not in RECURRENT], ["sft"], ["lora"], ["shared-on-disk-zero3"]),
    *product(["gpt_oss", "llama4"], ["sft"], ["qlora", "full"], ["on-disk-zero3"]),
    *product(RECURRENT, ["sft"], ["lora"], ["on-disk-zero3"]),
]
CASES = [
    pytest.param(case, marks=() if case in QUICK else pytest.mark.slow, id="-".join(case))
    for case in dict.fromkeys(QUICK + SLOW)
]


@pytest.fixture(scope="module")
def job_of(tiny_job, task_job, tiny_model, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")

    @functools.cache
    def folder_of(model):
        return save_published(tmp_path_factory.mktemp(model), model) if model in PUBLISHED else tiny_model(model)

    def job(model="llama", task="sft", method="full"):
        keys = {"model.path": str(folder_of(model)), "resources.nvme_path": str(disk)} | METHODS[method]
        if task == "sft":
            return tiny_job(keys | {"output.eval_generate": int(model == "llama" and method == "full")})
        return task_job(task, keys)

    return job


@pytest.fixture(scope="module")
def outcomes(request, job_of):
    items = [item for item in request.session.items if item.module is request.module and "case" in item.fixturenames]
    cases = [item.callspec.params["case"] for item in items]
    plain = {case[:3]: assign(job_of(*case[:3])) for case in cases}
    return train_all(plain | {case: assign(job_of(*case[:3]), **PLANS[case[3]]) for case in cases})


@pytest.mark.parametrize("case", CASES)
def test_all_is_as_under_the_plainest_plan(case, outcomes):
    found, expected = outcomes[case], outcomes[case[:3]]
    assert found.curve == pytest.approx(expected.curve, rel=1e-4)
    assert found.eval_losses == pytest.approx(expected.eval_losses, rel=1e-4)
    for own, plain in zip(found.of(Evaluated), expected.of(Evaluated), strict=True):
        assert own.samples == plain.samples
        assert getattr(own, "accuracy", None) == getattr(plain, "accuracy", None)


@pytest.mark.slow
def test_a_run_resumes_with_another_degree_of_sequence_parallelism(job_of):
    def job():
        return job_of().replace({"output.checkpoint_every": 2, "data.eval": None, "output.eval_generate": 0})

    unbroken = train_all({"first": assign(job(), **PLANS["shared-on-disk-zero3"])})["first"]
    plans = ("chunked", "more-workers-than-kv-heads")
    resumed = {plan: replace(assign(job(), **PLANS[plan]), resume_from=checkpoint_of(unbroken, 2)) for plan in plans}
    for outcome in train_all(resumed).values():
        assert outcome.curve == pytest.approx(unbroken.curve[2:4] + unbroken.curve[6:], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_half_precision_stays_as_near_to_fp32_as_under_other_plans(job_of, precision, rounding):
    half = job_of().replace({"train.precision": precision})
    runs = train_all({"half": assign(half, **PLANS["shared-on-disk-zero3"]), "exact": assign(job_of())})
    assert runs["half"].curve == pytest.approx(runs["exact"].curve, rel=8 * rounding)


def test_a_disk_that_takes_no_activations_is_named_before_the_first_step(job_of, tmp_path):
    (tmp_path / "file").touch()
    job = job_of().replace({"resources.nvme_path": str(tmp_path / "file/folder")})
    outcome = train_here(assign(job, **OFFLOADED))
    assert isinstance(outcome.error, RunError) and "resources.nvme_path: activations cannot" in str(outcome.error)
    assert not outcome.of(Stepped)
