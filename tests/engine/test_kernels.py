"""Faster kernels learn what the reference does, and those of other libraries are checked before they are used."""

import gzip
import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import orchestrator
from orchestrator.engine.inference import batches_of, frozen_train_step
from orchestrator.models.families.mamba.kernels import MAMBA_SSM, is_mamba_mixer
from orchestrator.models.families.mamba.mixers import Mixer
from orchestrator.models.kernel_api.features import FLASH, LIGER, TRITON
from orchestrator.models.kernel_api.kernel import Kernel
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernels import flash, table, tree
from orchestrator.models.kernels.head import EachScore, SummedScore, cross_entropy_
from orchestrator.models.kernels.lora import fused_lora
from orchestrator.models.kernels.products import CACHE_CAPACITY, product
from orchestrator.models.kernels.table import KERNELS, features_of
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import Notice
from tests.support.ranks import assign, checkpoint_of, on_ranks, train_all, train_here
from tests.support.reference import reference_curve

LORA = {"adapter": {"type": "lora", "rank": 4}}


def said(outcome):
    return " ".join(notice.message for notice in outcome.of(Notice))


@pytest.mark.parametrize("tokens", [1, 3, 64])
def test_the_fused_loss_and_its_gradients_are_cross_entropys_over_any_chunks(tokens):
    torch.manual_seed(0)
    hidden, weight = (10 * torch.randn(10, 4)).requires_grad_(), torch.randn(7, 4, requires_grad=True)
    targets, shares = torch.randint(7, (10,)), torch.randn(10)
    plain = -functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    pairs = [
        (plain @ shares, EachScore.apply(hidden, weight.detach(), targets, tokens, cross_entropy_) @ shares, [hidden]),
        (
            plain @ shares / 3,
            SummedScore.apply(hidden, weight, targets, shares, tokens, cross_entropy_) / 3,
            [hidden, weight],
        ),
    ]
    for expected, found, inputs in pairs:
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(it, inputs, retain_graph=True) for it in (found, expected)))


@pytest.mark.parametrize(
    ("family", "keys", "names"),
    [
        ("llama", LORA | {"model.quantization": "nf4"}, "fused LoRA, lean RMSNorm, fused loss"),
        ("gpt2", LORA, "fused LoRA, fused GELU, fused loss"),
        ("t5", {}, "lean RMSNorm, fused GELU, fused loss"),
    ],
)
def test_our_kernels_are_named_and_learn_what_the_reference_does(tiny_job, family, keys, names):
    own, plain = (train_here(assign(tiny_job(keys, family), kernels=kind)) for kind in ("auto", "reference"))
    assert own.curve == pytest.approx(plain.curve, rel=1e-4)
    assert (said(own), said(plain)) == (f"Kernels: {names}.", "")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_product_keeps_fp32(monkeypatch, is_transposed):
    monkeypatch.delenv(CACHE_CAPACITY, raising=False)
    rows, weight, bias = torch.randn(131, 520), torch.randn(520, 520), torch.randn(520)
    weight = weight.T if is_transposed else weight
    expected = functional.linear(rows.double(), weight.double(), bias.double())
    assert (product(rows, weight, bias) - expected).norm() < 1e-6 * expected.norm()


def test_fused_lora_drops_what_peft_does(tiny_job):
    keys = {"adapter": {"type": "lora", "rank": 4, "dropout": 0.3}}
    own, plain = (train_here(assign(tiny_job(keys), kernels=kind, recompute=0.5)) for kind in ("auto", "reference"))
    assert "fused LoRA" in said(own)
    assert own.curve == pytest.approx(plain.curve, rel=1e-4)
    assert own.eval_losses == pytest.approx(plain.eval_losses, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kernel_that_can_run_here_passes_its_self_check(device, dtype):
    probe = Probe(torch.device(device), dtype)
    usable = [kernel for kernel in KERNELS if set(kernel.needs) <= set(features_of(probe.device, dtype))]
    assert {kernel.name: kernel.fault(probe) for kernel in usable} == dict.fromkeys(it.name for it in usable)
    assert len(usable) >= 4


def test_a_kernel_that_fails_its_self_check_is_named_and_the_next_is_used(tiny_job, tiny_rows, monkeypatch):
    """Without a GPU or the interpreter, Triton's and Liger's kernels really fail."""
    monkeypatch.setattr("orchestrator.engine.kernels.features_of", lambda *_: [TRITON, LIGER, FLASH])
    outcome = train_here(assign(job := tiny_job(), packing=True))
    assert outcome.curve == pytest.approx(reference_curve(job, tiny_rows["train"]), rel=1e-4)
    assert said(outcome).count("is broken") == 5 and "Kernels: lean RMSNorm, fused loss." in said(outcome)


@pytest.mark.parametrize("slower", ["first", "second"])
def test_of_mamba_ssm_and_our_scan_the_faster_is_used(tiny_job, monkeypatch, slower):
    def rival(name, needs):
        def compare(probe):
            passes = 2000 if name == slower else 1
            work = lambda inputs: sum(inputs / passes for _ in range(passes))  # noqa: E731
            return Comparison(work, torch.clone, [probe.random(4)])

        return Kernel(name, is_mamba_mixer, Mixer.scan, compare, needs, method="scan")

    monkeypatch.setattr(table, "KERNELS", (rival("first", (MAMBA_SSM,)), rival("second", (TRITON,))))
    monkeypatch.setattr("orchestrator.engine.kernels.features_of", lambda *_: [TRITON, MAMBA_SSM])
    outcome = train_here(assign(tiny_job({"train.steps": 1, "data.eval": None}, "mamba")))
    assert said(outcome) == f"Kernels: {'second' if slower == 'first' else 'first'}."


@pytest.mark.parametrize(
    "compare", [flash.compare_attention, partial(tree.compare_tree_attention, tree.attend_with_flash)]
)
def test_variable_length_attention_is_called_as_torch_defines_it(compare, monkeypatch):
    """Its kernel needs a GPU. On the meta device, torch still checks the arguments and gives the shapes."""
    monkeypatch.setattr(
        Probe, "random", lambda probe, *shape, seed: torch.empty(shape, device="meta", dtype=probe.dtype)
    )
    comparison = compare(Probe(torch.device("meta"), torch.bfloat16))
    query, key, value = (operand.requires_grad_() for operand in comparison.operands)
    outputs = comparison.kernel(query, key, value)[:1].transpose(1, 2)
    gradients = torch.autograd.grad(outputs.sum(), (query, key, value))
    assert [it.shape for it in (outputs, *gradients)] == [it.shape for it in (query, query, key, value)]


def test_eval_and_predict_get_the_kernels_of_a_worker(tiny_job):
    job, events = tiny_job(LORA).with_defaults(), []
    train_step = frozen_train_step(ModelLoader(job, events.append), job, torch.device("cpu"), batches_of(2))
    layer = train_step.backend.network.model.model.layers[0]
    assert layer.mlp.up_proj.forward.func is fused_lora
    assert layer.self_attn.config._attn_implementation == "sdpa_by_example"


def with_cpu_adam(device, assignments):
    from orchestrator.engine.optimizers import cpu_adam

    cpu_adam.is_installed = lambda: True  # DeepSpeed then builds it
    return [train_here(assignment, device) for assignment in assignments]


@pytest.mark.slow
def test_deepspeeds_cpu_adam_keeps_the_rule_and_resumes(tiny_job, tiny_rows):
    def run(*assignments):
        return on_ranks(1, with_cpu_adam, assignments)[0]

    job, offload = tiny_job({"output.checkpoint_every": 2}), {"offload_optimizer": "cpu", "micro_batch": 2}
    expected = reference_curve(job, tiny_rows["train"])
    first, second = run(assign(job, zero=1, **offload), assign(tiny_job(), zero=3, **offload))
    (resumed,) = run(replace(assign(tiny_job(), zero=3, **offload), resume_from=checkpoint_of(first, 2)))
    assert first.curve == pytest.approx(expected, rel=1e-4) and second.curve == pytest.approx(expected, rel=1e-4)
    assert resumed.curve == pytest.approx(expected[2:4] + expected[6:], rel=1e-4)
    assert all("Kernels:" in said(it) and "CPUAdam." in said(it) for it in (first, second, resumed))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_layers_keep_the_rule(tiny_job, tiny_rows, device):
    plans = [{"packing": True, "micro_batch": 2}, {"recompute": 0.5, "zero": 2 if find_spec("deepspeed") else 0}]
    job = tiny_job(LORA | {"plan.compile": True})
    outcomes = train_all(
        {n: assign(tiny_job(LORA | {"plan.compile": True}), compile=True, **plan) for n, plan in enumerate(plans)},
        device,
    )
    for outcome in outcomes.values():
        assert outcome.curve == pytest.approx(reference_curve(job, tiny_rows["train"]), rel=1e-4)


def test_a_compiler_that_fails_is_named_and_left_out_unless_it_is_pinned(tiny_job, tiny_rows, monkeypatch):
    def broken(*_):
        raise OSError("no g++")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    outcome = train_here(assign(job := tiny_job(), compile=True))
    assert outcome.curve == pytest.approx(reference_curve(job, tiny_rows["train"]), rel=1e-4)
    assert "torch.compile failed" in said(outcome)
    assert "remove the key" in str(train_here(assign(tiny_job({"plan.compile": True}), compile=True)).error)


def test_a_profile_holds_the_steps_after_the_first(tiny_job):
    run = orchestrator.run(tiny_job({"train.steps": 6}), ray=False, profile=True, quiet=True)
    trace = json.loads(gzip.decompress(Path(run.path, "profile/worker-0.json.gz").read_bytes()))
    names = [event["name"] for event in trace["traceEvents"]]
    assert [name for name in names if name.startswith("ProfilerStep")] == [f"ProfilerStep#{n}" for n in (1, 2, 3)]
    assert "aten::mm" in names
