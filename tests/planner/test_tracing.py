"""A trace of a few shape-only layers gives the memory of a real pass through all of them."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from orchestrator.models.kernels.table import Setting, install, preferred
from orchestrator.models.loading import ModelLoader
from orchestrator.models.self_check import can_skip_unread, prepare_for_packing
from orchestrator.planner.traced_model import RowShape, TracedModel
from orchestrator.planner.tracing import recorder
from orchestrator.planner.tracing.layers import layer_kinds
from orchestrator.planner.tracing.shape_only import TensorLayout, shape_only
from orchestrator.planner.tracing.timeline import peak_activation_bytes
from orchestrator.spec.events import ignore
from orchestrator.tasks.next_token import next_token
from tests.support.planning import bare_job, save_config

WIDER = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_hidden_layers": 7}
DEEP = {
    "llama": WIDER,
    "gemma2": WIDER | {"sliding_window": 16},
    "mixtral": WIDER,
    "gpt2": {"n_embd": 64, "n_layer": 7, "attn_pdrop": 0.1, "resid_pdrop": 0.1, "vocab_size": 9000},
    "t5": {"d_model": 64, "d_ff": 192, "num_layers": 5, "dropout_rate": 0.1},
    "bart": {"d_model": 64, "encoder_layers": 4, "decoder_layers": 5},
}


@pytest.fixture
def job_of(tmp_path):
    def job(family, overrides=None, **changes):
        folder = save_config(tmp_path, family, **DEEP[family] | changes)
        return bare_job(folder, {"model.init": "random", "train.precision": "fp32"} | (overrides or {})).with_defaults()

    return job


def shape_for(family, length=96):
    target = length // 2 if family in ("t5", "bart") else 0
    return RowShape(length, target, target or length - 1), RowShape(length - 9, target, target or 20)


def really_allocated(job, shape, recompute, packing):
    """The allocator's own peak in a real pass whose gradients are handed on, as a backend would take them."""
    network = ModelLoader(job, ignore).load(torch.device("cpu")).train()
    network.skips_unread = job.plan.kernels != "reference" and can_skip_unread(network.model)
    network.recompute(recompute)
    install(network, [] if job.plan.kernels == "reference" else preferred(network, Setting()))
    prepare_for_packing(network.model)
    for weight in network.trainable().values():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    task = next_token(network.model.config, packing)
    batch = task.collate([row.example() for row in shape])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        task.loss_sum(network, batch).backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("family", "overrides", "recompute"),
    [
        *((family, {}, 0.0) for family in DEEP),
        ("llama", {"adapter": "lora"}, 0.5),
        ("llama", {"adapter": "lora", "plan.packing": True}, 0.0),
        ("gpt2", {"plan.packing": True}, 0.5),
        ("gpt2", {"adapter": "lora", "plan.kernels": "reference"}, 0.0),
        ("llama", {"adapter": "lora", "model.quantization": "nf4"}, 0.0),
        ("llama", {"adapter": {"type": "lora", "targets": ["layers.4.mlp.up_proj"]}}, 0.0),
        ("mixtral", {"adapter": "lora"}, 0.5),
        ("mixtral", {"adapter": "lora", "model.quantization": "nf4"}, 0.0),
        ("gpt2", {"adapter": "dora"}, 0.0),
        ("t5", {"adapter": "ia3"}, 0.75),
    ],
    ids=str,
)
def test_the_traced_peak_is_the_allocators(job_of, family, overrides, recompute):
    job, shape = job_of(family, overrides), shape_for(family)
    traced_model = TracedModel(job)
    traced = peak_activation_bytes(
        traced_model.training(shape, recompute, "cpu", Setting(packing=bool(job.plan.packing)))
    )
    assert traced_model.untraceable is None
    assert traced == pytest.approx(really_allocated(job, shape, recompute, job.plan.packing), rel=0.03)


def test_a_trace_holds_for_a_router_that_uses_every_expert(job_of):
    """Without values, every token would seem to choose the first expert, and only that one would be dequantized."""
    job = job_of("mixtral", {"adapter": "lora", "model.quantization": "nf4"}, num_local_experts=32, num_hidden_layers=2)
    shape = shape_for("mixtral", 24)
    timeline = TracedModel(job).training(shape, 1.0, "cpu")
    all_gates_and_ups = 4 * 32 * 64 * 2 * 192
    assert max(size for interval in timeline for _, size in interval.storages) == all_gates_and_ups
    assert peak_activation_bytes(timeline) >= really_allocated(job, shape, 1.0, False)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_mixture_is_traced_with_grouped_products_and_its_balancing_loss(job_of, precision):
    def trace(overrides):
        traced_model = TracedModel(job_of("mixtral", {"adapter": "lora", "train.precision": precision, **overrides}))
        timeline = traced_model.training(shape_for("mixtral"), 0.0, "flash")
        assert traced_model.untraceable is None
        assert any("experts" in kernel.name for kernel in traced_model.chosen_kernels("flash", Setting()))
        return peak_activation_bytes(timeline)

    assert trace({"model.config.output_router_logits": True}) > trace({})


def test_the_work_of_a_trace_does_not_grow_with_depth(job_of, monkeypatch):
    shallow, deep = (
        TracedModel(job_of("llama", {"plan.kernels": "reference"}, num_hidden_layers=layers)) for layers in (10, 100)
    )
    monkeypatch.setattr(recorder, "_MOST_OPERATIONS", 1000)
    few, many = (traced_model.training(shape_for("llama"), 0.0, "cpu") for traced_model in (shallow, deep))
    assert deep.untraceable is None
    assert sum(interval.kernels for interval in many) > 10_000
    assert sum(interval.opening == "gradient" for interval in many) == len(deep.inventory.weights)
    assert 8 < peak_activation_bytes(many) / peak_activation_bytes(few) < 10


def test_sliding_and_full_attention_are_different_kinds_of_layer(job_of):
    network = ModelLoader(job_of("gemma2"), ignore).load(torch.device("cpu"))
    first, *middle, last = layer_kinds(network, network.layers()).values()
    assert first is last is None
    assert middle[0] == middle[2] != middle[1] == middle[3]


@pytest.mark.parametrize(
    ("family", "precision", "kernels", "is_quadratic"),
    [
        ("gpt2", "fp32", "cpu", True),  # its dropout
        ("gpt2", "fp32", "efficient", False),
        ("gpt2", "fp16", "unfused", True),
        ("llama", "bf16", "flash", False),
        ("llama", "fp16", "efficient", False),  # its GQA are repeated
    ],
)
def test_attention_grows_as_on_the_target(job_of, family, precision, kernels, is_quadratic):
    traced_model = TracedModel(job_of(family, {"train.precision": precision}, vocab_size=259))
    short, long = (
        peak_activation_bytes(traced_model.training(shape_for(family, length), 0.5, kernels)) for length in (512, 1024)
    )
    assert traced_model.untraceable is None
    assert long / short > 3 if is_quadratic else long / short < 2.05


@pytest.mark.parametrize(
    ("family", "kernels", "names"),
    [
        (
            "llama",
            "flash",
            "Liger's RMSNorm, Liger's SwiGLU, Liger's RoPE, variable-length flash attention, Triton cross",
        ),
        ("llama", "efficient", "lean RMSNorm, fused loss"),
        ("mamba", "triton", "Triton selective scan, Triton cross"),
        ("hgrn_bit", "flash", "Triton gated scan, Triton BitLinear"),
    ],
)
def test_the_kernels_that_a_gpu_will_run_are_traced(tmp_path, family, kernels, names):
    job = bare_job(save_config(tmp_path, family), {"model.init": "random", "train.precision": "bf16"}).with_defaults()
    traced_model, style = TracedModel(job), Setting(packing=True)
    assert ", ".join(kernel.name for kernel in traced_model.chosen_kernels(kernels, style)).startswith(names)
    on_gpu, on_cpu = (
        peak_activation_bytes(traced_model.training(shape_for(family), 0.5, it, style)) for it in (kernels, "cpu")
    )
    assert traced_model.untraceable is None and on_gpu > 0
    assert kernels == "efficient" or on_gpu != on_cpu


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_more_trained_tokens_never_take_less_memory(tmp_path, adapter):
    """Else the micro-batch with the most of them would not be the one to plan for."""
    job = bare_job(save_config(tmp_path, vocab_size=2**16), {"adapter": adapter, "train.precision": "fp32"})
    traced_model = TracedModel(job.with_defaults())
    peaks = [
        peak_activation_bytes(traced_model.training((RowShape(600, 0, trained),), 0.0, "cpu"))
        for trained in (200, 256, 257, 512, 513)
    ]
    assert peaks == sorted(peaks)


def test_stage_3_keeps_the_inputs_of_frozen_layers(job_of):
    traced_model = TracedModel(job_of("llama", {"adapter": {"type": "lora", "targets": ["q_proj"]}}))
    plain, sharded = (
        peak_activation_bytes(traced_model.training(shape_for("llama"), 0.0, "cpu", Setting(stage_3)))
        for stage_3 in (False, True)
    )
    inputs_of_a_layer = 2 * 96 * (64 + 192) * 4  # of the gate and up projections, and of the down projection
    assert sharded - plain == pytest.approx(7 * inputs_of_a_layer, rel=0.15)


def test_a_blank_tensor_can_be_larger_than_ram():
    tensor = shape_only(TensorLayout((2**19, 2**19), (2**19, 1), torch.float32))
    assert tensor.nbytes == 2**40
    assert tensor[-1, -1].item() == 0
