"""A mixture of experts learns the same under every plan, with LoRA on its experts and with its balancing loss."""

import functools

import peft
import pytest
import torch

from orchestrator import JobError
from orchestrator.models.adapters import adapter_config
from orchestrator.models.loading import weightless_model
from orchestrator.models.quantization.layers import quantized_weights
from tests.support.mixtures import MIXTURES, our_model, plain_mixture, save_mixture
from tests.support.ranks import assign, train_all, train_here
from tests.support.reference import mean_loss, reference_curve

LORA = {"adapter": {"type": "lora", "rank": 4}}
BALANCED = {"model.config": {"output_router_logits": True, "router_aux_loss_coef": 0.5}}
METHODS = {
    "qlora": {**LORA, "model.quantization": "nf4"},
    "experts-alone": {"adapter": {"type": "lora", "rank": 4, "targets": ["experts"]}},
    "lora-balanced": {**LORA, **BALANCED},
    "full-balanced": BALANCED,
}
# One step has a single row, so a rank runs a filler. The shortest rows reach at most half of Qwen's experts.
PLANS = {
    "zero0-padded": {"workers": 2, "zero": 0},
    "zero1-padded": {"workers": 2, "zero": 1},
    "zero2-single": {"workers": 2, "zero": 2, "micro_batch": 1},
    "zero3-single": {"workers": 2, "zero": 3, "micro_batch": 1},
    "zero3-packed-recomputed": {"workers": 2, "zero": 3, "packing": True, "recompute": 1.0},
    "zero3-offloaded": {"workers": 3, "zero": 3, "offload_parameters": "cpu", "offload_optimizer": "cpu"},
}
QUICK = [
    ("mixtral", "full-balanced", "zero3-packed-recomputed"),
    ("qwen3_moe", "qlora", "zero3-single"),
    ("gpt_oss", "lora-balanced", "zero0-padded"),
]
SLOW = [
    *(("qwen3_moe", "lora-balanced", plan) for plan in PLANS),
    *(("qwen3_moe", "experts-alone", plan) for plan in ("zero2-single", "zero3-single", "zero3-packed-recomputed")),
    *(("gpt_oss", "qlora", plan) for plan in ("zero1-padded", "zero3-packed-recomputed", "zero3-offloaded")),
    *(("gpt_oss", "full-balanced", plan) for plan in ("zero2-single", "zero3-offloaded")),
    *((name, "qlora", "zero3-single") for name in MIXTURES if name != "qwen3_moe"),
    *((name, "full-balanced", "zero3-single") for name in ("qwen3_next", "granitemoehybrid")),
]
CASES = [
    pytest.param(case, marks=() if case in QUICK else pytest.mark.slow, id="-".join(case)) for case in QUICK + SLOW
]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return functools.cache(lambda name: save_mixture(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def job_of(tiny_job, mixture):
    return lambda name, overrides: tiny_job({"model.path": str(mixture(name)), **overrides})


@pytest.fixture(scope="module")
def outcomes(request, job_of):
    items = [item for item in request.session.items if item.module is request.module and "case" in item.fixturenames]
    cases = [item.callspec.params["case"] for item in items]
    return train_all({case: assign(job_of(case[0], METHODS[case[1]]), **PLANS[case[2]]) for case in cases})


@pytest.fixture(scope="module")
def plain_base(job_of, mixture):
    def load(name, method):
        """Under NF4 it has the values that ours dequantizes to."""
        model, ours = plain_mixture(mixture(name), name), our_model(job_of(name, METHODS[method]))
        quantized = quantized_weights(ours)
        for key, parameter in ours.named_parameters():
            if parameter in quantized:
                model.get_parameter(key.replace(".base_layer", "")).detach().copy_(
                    quantized[parameter].unpack(parameter)
                )
        return model

    return load


@pytest.fixture(scope="module")
def reference(job_of, plain_base, tiny_rows):
    @functools.cache
    def plain_curve(name, method):
        """transformers adds its own balancing loss here, to one row at a time."""
        job, model = job_of(name, METHODS[method]), plain_base(name, method)
        ours = our_model(job)
        if job.model.config:
            model.config.get_text_config().update(job.model.config)
            model.router_aux_loss_coef = job.model.config["router_aux_loss_coef"]
        if job.adapter:
            peft.inject_adapter_in_model(adapter_config(ours), model)
        start = {key: weight for key, weight in ours.named_parameters() if weight.requires_grad}
        assert not model.load_state_dict(start, strict=False).unexpected_keys
        for key, weight in model.named_parameters():
            weight.requires_grad = key in start
        return reference_curve(job, tiny_rows["train"], model=model)

    return plain_curve


@pytest.mark.parametrize("case", CASES)
def test_the_curve_and_the_saved_model_are_those_of_plain_libraries(case, outcomes, reference, plain_base, tiny_rows):
    outcome, (name, method, _) = outcomes[case], case
    assert outcome.curve == pytest.approx(reference(name, method), rel=1e-4)

    job, base = outcome.assignment.job, plain_base(name, method)
    saved = f"{job.output.path}/model"
    with torch.no_grad():
        before = mean_loss(base, tiny_rows["eval"]).item()
        model = peft.PeftModel.from_pretrained(base, saved) if job.adapter else plain_mixture(saved, name)
        after = mean_loss(model, tiny_rows["eval"]).item()
    assert outcome.eval_losses == pytest.approx([before, after], rel=1e-5)
    assert after != pytest.approx(before, rel=1e-4), "an untrained model must not pass"


@pytest.mark.parametrize("task", ["dpo", pytest.param("multiple_choice", marks=pytest.mark.slow)])
def test_the_balancing_loss_of_examples_with_several_sequences_does_not_depend_on_the_split(task, task_job, mixture):
    def first_step(overrides, **plan):
        settings = {"model.path": str(mixture("mixtral")), "train.steps": 1, "data.eval": None, **overrides}
        return train_here(assign(task_job(task, settings), **plan)).curve

    alone = first_step(BALANCED, micro_batch=1)
    assert first_step(BALANCED) == pytest.approx(alone, rel=1e-4)
    assert first_step(BALANCED, packing=True) == pytest.approx(alone, rel=1e-4)
    assert first_step(BALANCED, packing=True, share_prefixes=True) == pytest.approx(alone, rel=1e-4)
    assert alone[0] - first_step({})[0] > 0.5, "even routing would add the coefficient times top-k, which is 1"


def test_a_model_without_a_balancing_loss_refuses_one(job_of):
    with pytest.raises(JobError, match="no such loss for NemotronH"):
        weightless_model(job_of("nemotron_h", {"model.config.output_router_logits": True}))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_the_curve_of_fp32(precision, job_of, reference):
    """Rounding sends a few tokens to other experts, so the bound is that of bf16 for both."""
    plans = {plan: PLANS[plan] for plan in ("zero0-padded", "zero3-single")}
    overrides = {**METHODS["lora-balanced"], "train.precision": precision}
    outcomes = train_all({key: assign(job_of("qwen3_moe", overrides), **plan) for key, plan in plans.items()})
    for outcome in outcomes.values():
        losses = outcome.curve[: outcome.assignment.job.train.steps]
        assert losses == pytest.approx(reference("qwen3_moe", "lora-balanced")[: len(losses)], rel=3e-2)


@pytest.mark.slow
def test_compiled_layers_keep_the_curve(job_of, reference):
    job = job_of("mixtral", {**METHODS["lora-balanced"], "plan.compile": True})
    outcome = train_here(assign(job, compile=True, recompute=0.5))
    assert outcome.curve == pytest.approx(reference("mixtral", "lora-balanced"), rel=1e-4)
