"""Our recurrent and convolutional layers in the hybrid families, against transformers' own."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import orchestrator
from orchestrator import JobError
from orchestrator.models.families.hybrids import delta_rule
from orchestrator.models.families.hybrids.mixers import replace_mixers
from orchestrator.models.families.mamba.scans import dual_scan
from orchestrator.models.packed import Packed
from tests.support.published import load_published, published_config, save_published
from tests.support.ranks import assign, train_here

CPU = torch.device("cpu")
HYBRIDS = ["qwen3_5", "qwen3_next", "granitemoehybrid", "nemotron_h", "lfm2", "falcon_h1"]
VARIANTS = [
    *((name, {}) for name in HYBRIDS),
    ("falcon_h1", {"mamba_rms_norm": False}),
    ("falcon_h1", {"mamba_norm_before_gate": True}),
    ("lfm2", {"conv_bias": True}),
]


def theirs_and_ours(name, **changes):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(AutoModelForCausalLM.from_config(published_config(name, **changes).get_text_config()))
    replace_mixers(models[1])
    assert [type(module) for module in models[0].modules()] != [type(module) for module in models[1].modules()]
    return models


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_outputs_and_gradients_equal_transformers_across_chunks_and_with_padding(name, changes):
    tokens = torch.randint(259, (2, 140), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[1, :30] = 0
    results = []
    for model in theirs_and_ours(name, **changes):
        logits = model(tokens, attention_mask=mask, use_cache=False).logits[mask.bool()]
        torch.nn.functional.cross_entropy(logits, tokens[mask.bool()].roll(1)).backward()
        results.append({"logits": logits} | {key: weight.grad for key, weight in model.named_parameters()})
    for key, expected in results[0].items():
        assert (results[1][key] - expected).norm() <= 1e-4 * expected.norm() + 1e-8, key


@pytest.mark.parametrize("name", HYBRIDS)
def test_cached_generation_from_padded_prompts_equals_transformers(name):
    prompts = torch.tensor([[0, 0, 0, 5, 9], [4, 8, 15, 16, 23]])
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = [
        model.eval().generate(prompts, attention_mask=prompts > 0, **options).logits for model in theirs_and_ours(name)
    ]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


def delta_rule_by_token(q, k, v, g, beta):
    """Follows the formula for one example, in float64."""
    q, k = (heads.repeat_interleave(v.shape[2] // k.shape[2], dim=2)[0] for heads in (q, k))
    q, k = (heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt() for heads in (q, k))
    state = v.new_zeros(v.shape[2], k.shape[-1], v.shape[-1])
    outputs = []
    for t in range(v.shape[1]):
        state = g[0, t, :, None, None].exp() * state
        error = v[0, t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[0, t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / k.shape[-1] ** 0.5)
    return torch.stack(outputs)[None]


def dual_scan_by_token(x, dt, B, C, A):
    """Follows the formula for one example, in float64."""
    B, C = (groups.repeat_interleave(x.shape[2] // B.shape[2], dim=2)[0] for groups in (B, C))
    state = x.new_zeros(*x.shape[2:], B.shape[-1])
    outputs = []
    for t in range(x.shape[1]):
        state = (dt[0, t] * A).exp()[:, None, None] * state + torch.einsum("h,hc,hn->hcn", dt[0, t], x[0, t], B[t])
        outputs.append(torch.einsum("hcn,hn->hc", state, C[t]))
    return torch.stack(outputs)[None]


def assert_equals_each_example_alone(scan, formula, operands, lengths):
    leaves = [operand.requires_grad_() for operand in operands]
    found = scan(*leaves, continues=Packed.of(torch.tensor(lengths), CPU).continues)[0]
    examples = zip(*(leaf.double().split(lengths, dim=1) for leaf in leaves), strict=True)
    expected = torch.cat([formula(*example) for example in examples], dim=1).float()
    gradient = torch.randn_like(found)
    results = [(outputs, *torch.autograd.grad(outputs, leaves, gradient)) for outputs in (found, expected)]
    for ours, formulas in zip(*results, strict=True):
        assert (ours - formulas).norm() <= 1e-5 * formulas.norm()


# Examples begin inside a chunk, at its first token and at its last, and one spans several chunks.
LENGTHS = [5, 1, 58, 63, 1, 150, 3]


@pytest.mark.parametrize("decay", [0.01, 30], ids=["long memory", "short memory"])
def test_the_delta_rule_restarts_at_each_example(monkeypatch, decay):
    monkeypatch.setattr(delta_rule, "_SEGMENT_TOKENS", 128)
    torch.manual_seed(0)
    row = (1, sum(LENGTHS))
    q, k, v = torch.randn(*row, 2, 8), torch.randn(*row, 2, 8), torch.randn(*row, 4, 6)
    operands = [q, k, v, -decay * torch.rand(*row, 4), torch.rand(*row, 4)]
    assert_equals_each_example_alone(delta_rule.gated_delta_rule, delta_rule_by_token, operands, LENGTHS)


def test_mamba_2s_scan_restarts_at_each_example():
    torch.manual_seed(0)
    row = (1, sum(LENGTHS))
    A = -torch.tensor([0.01, 0.1, 1, 30])
    operands = [torch.randn(*row, 4, 6), torch.rand(*row, 4), torch.randn(*row, 2, 8), torch.randn(*row, 2, 8)]
    assert_equals_each_example_alone(
        lambda x, dt, B, C, continues: dual_scan(x, dt, A, B, C, continues=continues),
        lambda *example: dual_scan_by_token(*example, A.double()),
        operands,
        LENGTHS,
    )


@pytest.mark.parametrize("name", ["nemotron_h", "falcon_h1"])
@pytest.mark.parametrize("kind", ["lora", "ia3"])
def test_default_targets_leave_out_what_plain_peft_refuses(tiny_job, tmp_path, name, kind):
    base = save_published(tmp_path / name, name)
    job = tiny_job({"model.path": base, "adapter": {"type": kind}, "train.steps": 1, "data.eval": None})
    assert train_here(assign(job, packing=True)).error is None
    model = peft.PeftModel.from_pretrained(load_published(base, name), f"{job.output.path}/model")
    adapted = {key.rpartition(".")[2] for key in model.targeted_module_names}
    if kind == "lora":
        assert {"in_proj", "q_proj", "up_proj"} <= adapted and "out_proj" not in adapted
    else:
        assert adapted == {"k_proj", "v_proj", "down_proj"}


def test_a_layer_whose_weight_is_used_directly_is_neither_adapted_nor_quantized(tiny_job, tiny_model, train):
    """Falcon Mamba runs transformers' own code, which multiplies by the weight of `dt_proj`."""
    model = tiny_model("falcon_mamba", vocab_size=259, hidden_size=32, num_hidden_layers=2, state_size=4)
    job = tiny_job({"model.path": str(model), "adapter": "lora", "model.quantization": "nf4", "data.eval": None})
    assert train(job.replace({"train.steps": 1})).status == "finished"
    with pytest.raises(JobError, match=r"never calls its layers 'dt_proj'.* in_proj"):
        orchestrator.plan(job.replace({"adapter": {"type": "lora", "targets": ["dt_proj"]}}), gpu="T4")
