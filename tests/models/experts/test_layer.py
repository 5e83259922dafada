"""Our layer of experts gives the values and gradients of plain transformers and PEFT."""

import functools

import peft
import pytest
import torch

from orchestrator import JobError
from orchestrator.models.adapters import adapter_config
from orchestrator.models.experts import projection
from orchestrator.models.experts.layer import routed_layers
from orchestrator.models.experts.products import GroupedProducts
from orchestrator.models.experts.structure import expert_matrices, router_parts
from orchestrator.models.kernel_api.self_check import Probe
from orchestrator.models.kernels.experts import compare_grouped_products, multiply_at_once
from orchestrator.models.layout import Layout
from orchestrator.models.loading import ModelLoader, weightless_model
from orchestrator.models.merging import merged_tensors
from orchestrator.models.quantization.layers import quantized_weights
from orchestrator.models.quantization.weight import QuantizedWeight
from orchestrator.models.saving import save_model
from orchestrator.models.tensor_files import LazyTensor
from orchestrator.spec.events import ignore
from orchestrator.storage.location import Location
from tests.support.mixtures import mixture_names, our_model, plain_lora, plain_mixture, save_mixture

TOKENS = torch.arange(40, 100, 2).view(2, -1)
FEW_TOKENS = TOKENS[:1, :2]  # most experts get none


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return functools.cache(lambda name: save_mixture(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def job_of(tiny_job, mixture):
    return lambda name, overrides=None: tiny_job({"model.path": str(mixture(name)), **(overrides or {})})


def logits_and_gradients(model, tokens=TOKENS):
    model.zero_grad()
    logits = model(input_ids=tokens, use_cache=False).logits
    logits.logsumexp(dim=-1).square().mean().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return logits.detach(), gradients


def assert_same(ours, plain, tokens=TOKENS):
    logits, gradients = logits_and_gradients(ours, tokens)
    expected_logits, expected_gradients = logits_and_gradients(plain, tokens)
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)
    assert any("experts" in name and gradient.any() for name, gradient in gradients.items())
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-5)


def saved_plain_adapter(mixture, name, folder, **options):
    """Returns the model within PEFT's wrapper, whose names are ours."""
    adapted = plain_lora(plain_mixture(mixture(name), name), name, **options)
    adapted.save_pretrained(folder)
    return adapted.get_base_model()


@pytest.mark.parametrize("name", mixture_names())
def test_all_weights_get_the_gradients_of_transformers(name, job_of, mixture):
    ours, plain = our_model(job_of(name)), plain_mixture(mixture(name), name)
    assert routed_layers(ours)
    assert_same(ours, plain)
    assert_same(ours, plain, FEW_TOKENS)


@pytest.mark.parametrize("name", mixture_names())
def test_an_adapter_of_plain_peft_gives_its_logits_and_gradients_and_merges(name, job_of, mixture, tmp_path):
    plain = saved_plain_adapter(mixture, name, tmp_path)
    job = job_of(name, {"adapter": {"path": str(tmp_path)}})
    ours = our_model(job)
    assert_same(ours, plain)
    assert_same(ours, plain, FEW_TOKENS)

    merged = plain_mixture(mixture(name), name)
    tensors = merged_tensors(ModelLoader(job.with_defaults(), ignore))
    merged.load_state_dict({key: tensor.read() for key, tensor in tensors.items()}, strict=False)
    torch.testing.assert_close(merged(TOKENS).logits, plain(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", mixture_names())
def test_the_default_adapter_loads_in_plain_peft_and_in_transformers(name, job_of, mixture, tmp_path):
    job = job_of(name, {"adapter": {"type": "lora", "rank": 3, "dropout": 0.1}})
    ours = our_model(job).eval()
    base_logits = ours(input_ids=TOKENS).logits
    torch.testing.assert_close(base_logits, plain_mixture(mixture(name), name)(TOKENS).logits, rtol=1e-4, atol=1e-4)
    for weight in ours.parameters():
        if weight.requires_grad:
            weight.detach().normal_(std=0.1)
    save_model(ours, job.model, Layout(), Location(str(tmp_path)), LazyTensor.of, writes=True)

    in_peft = peft.PeftModel.from_pretrained(plain_mixture(mixture(name), name), tmp_path)
    in_transformers = plain_mixture(mixture(name), name)
    in_transformers.load_adapter(str(tmp_path))
    for plain in (in_peft, in_transformers):
        torch.testing.assert_close(plain(TOKENS).logits, ours(input_ids=TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"matrices": ("1.mlp.experts.down_proj",), "r": 40},
        {"matrices": ("gate_up_proj",), "use_rslora": True},
        {"rank_pattern": {r".*\.gate_up_proj": 6}, "alpha_pattern": {r".*\.gate_up_proj": 7}},
    ],
    ids=["one-matrix", "rslora", "a-rank-for-each-half"],
)
def test_adapters_on_some_of_the_matrices_load(options, job_of, mixture, tmp_path):
    plain = saved_plain_adapter(mixture, "qwen3_moe", tmp_path, **options)
    assert_same(our_model(job_of("qwen3_moe", {"adapter": {"path": str(tmp_path)}})), plain)


def test_an_adapter_on_the_router_is_refused_by_name(job_of, mixture, tmp_path):
    config = peft.LoraConfig(target_modules=[], target_parameters=["gate.weight", "experts.down_proj"])
    peft.get_peft_model(plain_mixture(mixture("qwen3_moe"), "qwen3_moe"), config).save_pretrained(tmp_path)
    with pytest.raises(JobError, match=r"adapter\.path: .* adapts the parameter .*gate\.weight"):
        our_model(job_of("qwen3_moe", {"adapter": {"path": str(tmp_path)}}))


@pytest.mark.parametrize("name", mixture_names())
def test_nf4_experts_compute_with_their_dequantized_values(name, job_of, mixture, tmp_path, monkeypatch):
    monkeypatch.setattr(projection, "DEQUANTIZED_AT_ONCE", 3 * 32 * 128)
    plain = saved_plain_adapter(mixture, name, tmp_path)
    ours = our_model(job_of(name, {"adapter": {"path": str(tmp_path)}, "model.quantization": "nf4"}))
    quantized = quantized_weights(ours)
    assert all(matrix.parameter in quantized for matrix in expert_matrices(ours))
    assert not any(weight in quantized for part in router_parts(ours) for weight in part.parameters())
    for key, parameter in ours.named_parameters():
        if parameter in quantized:
            original, rounded = plain.get_parameter(key), quantized[parameter].unpack(parameter)
            assert 0.02 < (rounded - original).norm() / original.norm() < 0.12
            original.copy_(rounded)
    assert_same(ours, plain)
    assert_same(ours, plain, FEW_TOKENS)


def test_only_experts_with_tokens_are_dequantized_and_no_matrix_is_kept(job_of, monkeypatch):
    layer = next(iter(routed_layers(our_model(job_of("qwen3_moe", {"adapter": "lora", "model.quantization": "nf4"})))))
    dequantized, kept, matrices = [], [], QuantizedWeight.matrices

    def noting(weight, packed, start, stop):
        dequantized.extend(range(start, stop))
        return matrices(weight, packed, start, stop)

    monkeypatch.setattr(QuantizedWeight, "matrices", noting)
    hidden = torch.randn(2, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        outputs = layer(hidden, torch.tensor([[3, 9], [4, 3]]), torch.rand(2, 2))
    outputs.sum().backward()
    assert dequantized == [3, 4, 9] * 4  # two matrices, forward and backward
    assert max(tensor.numel() for tensor in kept) < 32 * 64


def test_dropout_on_the_experts_has_the_gradient_of_its_own_mask(job_of):
    model = our_model(job_of("qwen3_moe", {"adapter": {"type": "lora", "rank": 2, "dropout": 0.5}})).double()
    layer = next(iter(routed_layers(model)))
    factors = [weight for weight in layer.parameters() if weight.requires_grad]
    for factor in factors:
        factor.detach().normal_(std=0.3)
    hidden, choices = (
        torch.randn(5, 32).double().requires_grad_(),
        torch.tensor([[0, 1], [2, 0], [0, 1], [7, 1], [0, 1]]),
    )

    def outputs(hidden, *_factors):
        torch.manual_seed(0)
        return layer(hidden, choices, torch.ones(5, 2))

    assert torch.autograd.gradcheck(outputs, (hidden, *factors), fast_mode=True)
    dropped = outputs(hidden)
    model.eval()
    assert not torch.allclose(dropped, outputs(hidden))
    assert adapter_config(model).lora_dropout == 0, "plain PEFT refuses any other beside target_parameters"


def test_grouped_mm_passes_its_self_check_and_gives_the_layers_gradients(job_of, mixture, tmp_path, monkeypatch):
    assert compare_grouped_products(Probe(torch.device("cpu"), torch.float32)).error() < 1e-5
    calls, grouped_mm = [], torch.nn.functional.grouped_mm
    plain = saved_plain_adapter(mixture, "gpt_oss", tmp_path, r=4)
    ours = our_model(job_of("gpt_oss", {"adapter": {"path": str(tmp_path)}}))
    monkeypatch.setattr(GroupedProducts, "multiply", multiply_at_once)
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k))
    assert_same(ours, plain)
    assert calls


def adapted(job):
    notices = []
    config = adapter_config(weightless_model(job.with_defaults(), notices.append))
    names = [*config.target_modules, *(getattr(config, "target_parameters", None) or ())]
    return {name.split(".", 3)[-1] for name in names}, [notice.message for notice in notices]


ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}
EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize(
    ("overrides", "expected", "warning"),
    [
        ({"adapter": "lora"}, ATTENTION | EXPERTS, None),
        ({"adapter": "lora", "model.skip_experts": True}, ATTENTION, None),
        ({"adapter": {"type": "lora", "targets": ["experts"]}}, EXPERTS, None),
        ({"adapter": {"type": "lora", "targets": ["gate_proj", "up_proj", "down_proj"]}}, EXPERTS, None),
        ({"adapter": {"type": "lora", "targets": ["experts.down_proj"]}}, {"mlp.experts.down_proj"}, None),
        ({"adapter": {"type": "lora", "targets": ["q_proj"]}}, {"self_attn.q_proj"}, None),
        ({"adapter": "dora"}, ATTENTION, "leaves out this model's experts"),
        ({"adapter": "ia3"}, {"self_attn.k_proj", "self_attn.v_proj"}, "Only LoRA can be put on them"),
    ],
)
def test_targets_choose_the_experts_or_leave_them_out(overrides, expected, warning, job_of):
    names, notices = adapted(job_of("qwen3_moe", overrides))
    assert names == expected
    assert [warning in notice for notice in notices] == ([True] if warning else [])


def test_targets_that_reach_only_the_shared_expert_are_told_of(job_of):
    _, notices = adapted(job_of("llama4", {"adapter": {"type": "lora", "targets": ["shared_expert.down_proj"]}}))
    assert any("add experts to adapter.targets" in notice for notice in notices)


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ({"adapter": {"type": "lora", "targets": ["gate_proj"]}}, "Add up_proj"),
        ({"adapter": {"type": "dora", "targets": ["experts"]}}, "only LoRA can be put on"),
        ({"adapter": {"type": "lora", "targets": ["experts"]}, "model.skip_experts": True}, "model.skip_experts"),
        ({"adapter": {"type": "lora", "targets": ["expert"]}}, "Did you mean 'experts'"),
        ({"model.skip_experts": True}, "needs an adapter"),
    ],
)
def test_targets_that_cannot_be_met_are_refused(overrides, error, job_of):
    with pytest.raises(JobError, match=error):
        adapted(job_of("qwen3_moe", overrides))
