"""Plan invariance: a plan changes speed and memory, never what is learned."""

import functools
import itertools

import peft
import pytest
import torch

from tests.support.ranks import assign, train_all
from tests.support.reference import mean_loss, reference_curve
from tests.support.tiny import load_plain

ADAPTERS = {"full": None, "lora": {"type": "lora", "rank": 4}, "dora": {"type": "dora", "rank": 4}, "ia3": "ia3"}
SHARDINGS = {
    "zero0": {"zero": 0},
    "zero1": {"zero": 1},
    "zero1-offload": {"zero": 1, "offload_optimizer": "cpu"},
    "zero2": {"zero": 2},
    "zero2-offload": {"zero": 2, "offload_optimizer": "cpu"},
    "zero3": {"zero": 3},
    "zero3-offload": {"zero": 3, "offload_optimizer": "cpu"},
    "zero3-weights": {"zero": 3, "offload_parameters": "cpu"},
    "zero3-both": {"zero": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"},
    "zero3-lean": {"zero": 3, "prefetch": False, "overlap": False},
    "zero3-half-kept": {"zero": 3, "overlap": False, "keep_gathered": 0.5},
    "zero3-weights-all-kept": {"zero": 3, "offload_parameters": "cpu", "keep_gathered": 1.0},
    "zero0-offload": {"zero": 0, "offload_optimizer": "cpu"},
}
# Steps have 5, 5, 1 and 5 rows: up to five micro-batches, and once fewer rows than workers.
SPLITS = {
    "whole": {},
    "single": {"micro_batch": 1, "kernels": "reference"},
    "whole-recomputed": {"recompute": 1.0},
    "by-tokens-half-recomputed": {"micro_batch": 3, "micro_batch_tokens": 90, "recompute": 0.5},
    "packed": {"packing": True},
    "packed-by-tokens-recomputed": {"packing": True, "micro_batch": 3, "micro_batch_tokens": 90, "recompute": 1.0},
    "shared": {"packing": True, "share_prefixes": True, "micro_batch_tokens": 90, "recompute": 0.5},
}
HALF_TOLERANCE = {"bf16": 3e-2, "fp16": 4e-3}  # eight times the rounding error of one number: 2^-8 and 2^-11
# Two plans of one precision agree at the first step as they do in fp32. From then on, a weight here and there is
# rounded the other way, so they agree within the rounding error of one number.
SAME_PRECISION_TOLERANCE = {"bf16": 2**-8, "fp16": 2**-11}

# (family, adapter, precision, workers, sharding, split)
FP32 = [
    *itertools.product(["llama"], ["full", "lora"], ["fp32"], [1, 2, 3], SHARDINGS, SPLITS),
    *itertools.product(
        ["llama", "gpt2", "t5"], ADAPTERS, ["fp32"], [2], ["zero0", "zero3"], ["by-tokens-half-recomputed"]
    ),
    *itertools.product(["gpt2", "t5"], ["full", "ia3"], ["fp32"], [2], ["zero3-half-kept"], ["whole-recomputed"]),
    *itertools.product(
        ["gemma2", "cohere", "granite", "mixtral", "bart"], ["full"], ["fp32"], [2], ["zero3"], ["whole"]
    ),
]
FP32 = list(dict.fromkeys(FP32))
SAVED = [case for case in FP32 if case[5] == "by-tokens-half-recomputed" or case[0] != "llama"]
HALF = list(
    itertools.product(
        ["llama"], ["full", "lora"], HALF_TOLERANCE, [2], ["zero0", "zero3"], ["packed-by-tokens-recomputed"]
    )
)
# Fused LoRA rounds in another order than PEFT's layer, and stage 3 cannot use it. So these adapters do without it.
SAME_KERNELS = {"full": "packed-by-tokens-recomputed", "lora": "single"}
SHARDED_HALF = [
    ("llama", adapter, precision, 2, sharding, SAME_KERNELS[adapter])
    for adapter, precision, sharding in itertools.product(SAME_KERNELS, HALF_TOLERANCE, SHARDINGS)
    if sharding not in ("zero0", "zero2-offload")
]


def is_quick(case):
    """Every sharding is run, with the numbers of workers, splits and half types taking turns. The rest is `slow`."""
    family, adapter, precision, workers, sharding, split = case
    turn = list(SHARDINGS).index(sharding) + list(ADAPTERS).index(adapter)
    if precision != "fp32":
        return sharding in ("zero0", "zero2", "zero3") and precision == list(HALF_TOLERANCE)[turn % 2]
    if family == "llama" and adapter in ("full", "lora"):
        return workers == 1 + turn % 3 and split == list(SPLITS)[(turn + turn // len(SPLITS)) % len(SPLITS)]
    return sharding == "zero3" and (adapter == "full" or family == "llama" or (family, adapter) == ("t5", "ia3"))


def cases(chosen):
    marked = [pytest.param(case, marks=() if is_quick(case) else pytest.mark.slow) for case in chosen]
    return pytest.mark.parametrize("case", marked, ids=lambda case: "-".join(map(str, case)))


@pytest.fixture(scope="module")
def job_of(tiny_job):
    def job(family, adapter, precision="fp32"):
        return tiny_job({"adapter": ADAPTERS[adapter], "train.precision": precision}, family)

    return job


@pytest.fixture(scope="module")
def outcomes(request, job_of):
    selected = dict.fromkeys(
        item.callspec.params["case"]
        for item in request.session.items
        if item.module is request.module and "outcomes" in item.fixturenames
    )
    jobs = {case: job_of(*case[:3]).replace({} if case in SAVED else {"data.eval": None}) for case in selected}
    return train_all(
        {case: assign(job, workers=case[3], **SHARDINGS[case[4]], **SPLITS[case[5]]) for case, job in jobs.items()}
    )


@pytest.fixture(scope="module")
def reference(job_of, tiny_rows):
    return functools.cache(lambda family, adapter: reference_curve(job_of(family, adapter), tiny_rows["train"]))


@pytest.fixture(scope="module")
def unsharded(job_of):
    """The curves of `zero: 0` in half precision, by adapter, precision and a factor on the learning rate."""
    assignments = {}
    for adapter, precision, factor in itertools.product(SAME_KERNELS, HALF_TOLERANCE, [1, 0.8]):
        job = job_of("llama", adapter, precision)
        job = job.replace({"data.eval": None, "train.learning_rate": factor * job.train.learning_rate})
        assignments[adapter, precision, factor] = assign(job, workers=2, zero=0, **SPLITS[SAME_KERNELS[adapter]])
    return {key: outcome.curve for key, outcome in train_all(assignments).items()}


@cases(FP32)
def test_loss_and_gradient_norm_equal_a_plain_loop(case, outcomes, reference):
    assert outcomes[case].curve == pytest.approx(reference(*case[:2]), rel=1e-4)


@cases(HALF)
def test_half_precision_stays_near_the_fp32_loop(case, outcomes, reference):
    assert outcomes[case].curve == pytest.approx(reference(*case[:2]), rel=HALF_TOLERANCE[case[2]])


@cases(SHARDED_HALF)
def test_in_half_precision_every_sharding_follows_zero_0(case, outcomes, unsharded):
    _, adapter, precision, *_ = case
    curve, expected = outcomes[case].curve, unsharded[adapter, precision, 1]
    first_step = slice(None, None, len(curve) // 2)
    assert curve[first_step] == pytest.approx(expected[first_step], rel=1e-4)
    assert curve == pytest.approx(expected, rel=SAME_PRECISION_TOLERANCE[precision])


@pytest.mark.parametrize("precision", HALF_TOLERANCE)
@pytest.mark.parametrize("adapter", ["full", "lora"])
def test_a_learning_rate_that_is_a_fifth_too_low_would_not_pass(adapter, precision, unsharded):
    right, wrong = unsharded[adapter, precision, 1], unsharded[adapter, precision, 0.8]
    assert wrong != pytest.approx(right, rel=SAME_PRECISION_TOLERANCE[precision])


@cases(SAVED)
def test_saved_model_gives_the_final_evaluation_loss_in_plain_libraries(case, outcomes, tiny_rows):
    job = outcomes[case].assignment.job
    saved, base = f"{job.output.path}/model", load_plain(job.model.path)
    with torch.no_grad():
        before = mean_loss(base, tiny_rows["eval"]).item()
        model = peft.PeftModel.from_pretrained(base, saved) if job.adapter else load_plain(saved)
        after = mean_loss(model, tiny_rows["eval"]).item()
    assert outcomes[case].eval_losses == pytest.approx([before, after], rel=1e-5)
    assert after != pytest.approx(before, rel=2e-5), "an untrained model must not pass"
