"""NF4 computes what transformers' own 4-bit models do, under every plan."""

import peft
import pytest
import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from orchestrator import JobError
from orchestrator.models.loading import ModelLoader
from orchestrator.models.quantization.bitsandbytes import NF4, QUANTIZED_AT_ONCE
from orchestrator.models.quantization.layers import QuantizedLinear, quantized_weights
from orchestrator.models.quantization.weight import QuantizedWeight
from orchestrator.spec.events import Notice
from tests.support.ranks import assign, train_all, train_here
from tests.support.reference import mean_loss
from tests.support.tiny import WHOLE_BLOCKS, load_plain

bitsandbytes = pytest.importorskip("bitsandbytes.functional")

CPU = torch.device("cpu")
NF4_LORA = {"model.quantization": "nf4", "adapter": {"type": "lora", "rank": 4}}
JOBS = {
    "llama-lora": ("llama", {}),
    "gpt2-dora": ("gpt2", {"adapter": {"type": "dora", "rank": 4}}),
    "t5-ia3": ("t5", {"adapter": "ia3"}),
    "llama-bf16": ("llama", {"train.precision": "bf16"}),
    "llama-fp16": ("llama", {"train.precision": "fp16"}),
    "llama-random": ("llama", {"model.init": "random"}),
}
PLANS = {
    "zero2": {"zero": 2, "micro_batch": 1},
    "zero3": {"zero": 3},
    "zero3-lean": {"zero": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu", "recompute": 1.0},
}
CASES = [("llama-lora", plan) for plan in PLANS] + [(job, "zero3") for job in list(JOBS)[1:]]
TOLERANCE = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 4e-3}


@pytest.fixture(scope="module")
def nf4_job(tiny_job):
    def job(name="llama-lora"):
        family, changes = JOBS[name]
        return tiny_job(NF4_LORA | changes, family)

    return job


@pytest.fixture(scope="module")
def sharded(nf4_job):
    return train_all({(job, plan): assign(nf4_job(job), workers=3, **PLANS[plan]) for job, plan in CASES})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(8, 64), (7, 10), (QUANTIZED_AT_ONCE // 64 + 1, 128)])
def test_packing_in_pieces_equals_bitsandbytes_on_the_whole(shape, dtype):
    value = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight = QuantizedWeight(NF4, value.shape, dtype)
    padded = nn.functional.pad(value.flatten(), (0, -value.numel() % 64))
    expected = bitsandbytes.dequantize_4bit(*bitsandbytes.quantize_4bit(padded, quant_type="nf4"))
    packed = weight.pack(value, CPU)
    assert torch.equal(weight.unpack(packed).flatten(), expected.flatten()[: value.numel()])
    assert packed.nbytes * 8 == 4.5 * len(padded)


@pytest.mark.parametrize("plain", [nn.Linear(64, 6), Conv1D(6, 64)], ids=["linear", "conv1d"])
def test_outputs_and_gradients_are_those_of_the_dequantized_weight(plain):
    weight = QuantizedWeight(NF4, plain.weight.shape, torch.float32, transposed=isinstance(plain, Conv1D))
    layer = QuantizedLinear(plain, weight)
    layer.weight.data = weight.pack(plain.weight.detach(), CPU)
    plain.weight.data = layer.dequantize()
    inputs = torch.randn(2, 3, 64, requires_grad=True)
    outputs = [module(inputs) for module in (layer, plain)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_three_workers_learn_what_one_does(case, sharded, nf4_job):
    job = nf4_job(case[0])
    alone = train_here(assign(job))
    assert sharded[case].curve == pytest.approx(alone.curve, rel=TOLERANCE[job.train.precision])


@pytest.mark.parametrize(("family", "sizes"), [("llama", WHOLE_BLOCKS | {"head_dim": 16}), ("gpt2", {"n_embd": 64})])
def test_adapter_gives_the_same_loss_on_transformers_own_4_bit_model(family, sizes, tiny_job, tiny_model, tiny_rows):
    job = tiny_job(NF4_LORA | {"model.path": str(tiny_model(family, **sizes))})
    outcome = train_here(assign(job))
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = load_plain(job.model.path, quantization_config=settings, dtype=torch.float32)
    # In training mode bitsandbytes does not switch to a coarser bf16 kernel; these models have no dropout.
    model = peft.PeftModel.from_pretrained(base, f"{job.output.path}/model").train()
    assert outcome.eval_losses[-1] == pytest.approx(mean_loss(model, tiny_rows["eval"]).item(), rel=1e-4)
    unquantized = mean_loss(load_plain(job.model.path), tiny_rows["eval"]).item()
    assert outcome.eval_losses[0] != pytest.approx(unquantized, rel=1e-4)


@pytest.mark.slow
def test_a_random_base_is_saved_dequantized(sharded, tiny_rows):
    outcome = sharded["llama-random", "zero3"]
    saved = f"{outcome.assignment.job.output.path}/model"
    model = peft.PeftModel.from_pretrained(load_plain(f"{saved}/base"), saved)
    assert outcome.eval_losses[-1] == pytest.approx(mean_loss(model, tiny_rows["eval"]).item(), rel=1e-5)


def test_each_weight_is_quantized_before_it_is_sharded_and_the_next_is_read(nf4_job):
    loader = ModelLoader(nf4_job(), print)
    flat, loaded = list(quantized_weights(loader.model)), []

    def shard(parameter):
        if any(parameter is weight for weight in flat):
            loaded.append(sum(not weight.is_meta for weight in flat))

    loader.load(CPU, shard)
    assert loaded == list(range(1, 2 * 7 + 1))


def test_experts_that_stay_large_are_told_of(tiny_job):
    events = []
    ModelLoader(tiny_job(NF4_LORA | {"model.skip_experts": True}, "mixtral"), events.append)
    assert any(isinstance(event, Notice) and "in 4 bits" in event.message for event in events)


def test_quantization_without_an_adapter_is_refused(tiny_job):
    with pytest.raises(JobError, match=r"model\.quantization.*adapter: lora"):
        tiny_job({"model.quantization": "nf4"})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-lora", "gpt2-dora"])
def test_a_gpu_learns_what_the_cpu_does(name, nf4_job):
    on_gpu = train_here(assign(nf4_job(name)), torch.device("cuda", 0))
    assert on_gpu.curve == pytest.approx(train_here(assign(nf4_job(name))).curve, rel=1e-3)
