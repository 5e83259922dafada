"""Mamba and Mamba-2 against transformers' own, which use its fallback scans here."""

import json
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator import JobError
from orchestrator.models.families.mamba import scans
from orchestrator.models.families.mamba.mixers import replace_mixers
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import Notice, ignore
from tests.support.fused import fused_modules, train_with_fused
from tests.support.ranks import assign, on_ranks, train_here
from tests.support.reference import mean_loss, reference_curve
from tests.support.tiny import CONFIGS, load_plain

FAMILIES = pytest.mark.parametrize("family", ["mamba", "mamba2"])
PROJECTIONS = {"mamba": ["in_proj", "x_proj", "dt_proj", "out_proj"], "mamba2": ["in_proj", "out_proj"]}


@FAMILIES
@pytest.mark.parametrize("length", [1, 17, 300])
def test_outputs_and_gradients_equal_the_fallbacks_across_chunks_and_with_padding(tiny_model, family, length):
    assert max(scans._MOST_TOKENS, scans._DUAL_TOKENS) < 300
    tokens = torch.randint(259, (3, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[1, : length // 3], mask[2, length // 2 + 1 :] = 0, 0
    theirs, ours, found = load_plain(tiny_model(family)), load_plain(tiny_model(family)), []
    replace_mixers(ours)
    for model in (theirs, ours):
        logits = model(tokens, attention_mask=mask, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten()).backward()
        found.append({"logits": logits} | {name: weight.grad for name, weight in model.named_parameters()})
    for name, expected in found[0].items():
        assert (found[1][name] - expected).abs().max() <= 1e-5 * min(1, expected.abs().max()), name


@FAMILIES
def test_cached_generation_from_padded_prompts_equals_transformers(tiny_model, family):
    theirs, ours = load_plain(tiny_model(family)), load_plain(tiny_model(family))
    replace_mixers(ours)
    prompts = torch.tensor([[0, 0, 0, 5, 9], [4, 8, 15, 16, 23]])
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    found = [model.generate(prompts, attention_mask=prompts > 0, **options).logits for model in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def sharded(tiny_job):
    """On two ZeRO-3 workers, under each kind of kernel."""
    adapters = {"full": lambda _: None, "lora": lambda it: {"type": "lora", "rank": 4, "targets": PROJECTIONS[it]}}
    cases = {
        (family, name, kernels): assign(
            tiny_job({"adapter": adapter(family), "output.eval_generate": 1 if name == "lora" else 0}, family),
            **{"workers": 2, "zero": 3, "micro_batch": 2, "recompute": 0.5, "kernels": kernels},
        )
        for family in PROJECTIONS
        for name, adapter in adapters.items()
        for kernels in ("reference", "fused")
    }
    return dict(zip(cases, on_ranks(2, train_with_fused, list(cases.values()))[0], strict=True))


@pytest.mark.slow
@FAMILIES
@pytest.mark.parametrize("kernels", ["reference", "fused"])
def test_zero_3_learns_what_a_plain_loop_does_one_row_at_a_time(sharded, tiny_rows, family, kernels):
    outcome, fused_calls = sharded[family, "full", kernels]
    assert outcome.curve == pytest.approx(reference_curve(outcome.assignment.job, tiny_rows["train"]), rel=1e-4)
    assert fused_calls > 8 if kernels == "fused" else fused_calls == 0


@pytest.mark.slow
@FAMILIES
def test_lora_takes_effect_on_every_projection_on_each_kernel_path(sharded, family):
    (own, _), (fused, fused_calls) = (sharded[family, "lora", kernels] for kernels in ("reference", "fused"))
    assert fused.curve == pytest.approx(own.curve, rel=1e-4) and fused_calls > 8
    for outcome in (own, fused):
        saved = load_file(f"{outcome.assignment.job.output.path}/model/adapter_model.safetensors")
        moved = [name.split(".")[-3] for name, value in saved.items() if "lora_B" in name and value.any()]
        assert sorted(moved) == sorted(PROJECTIONS[family] * 2)
        assert any("export --merge" in notice.message for notice in outcome.of(Notice))


@pytest.mark.parametrize("targets", [None, PROJECTIONS["mamba"]], ids=["usual", "all"])
def test_exports_give_the_runs_loss_in_plain_transformers(tiny_job, tiny_rows, train, tmp_path, targets):
    job = tiny_job({"adapter": {"type": "lora", "targets": targets}, "train.learning_rate": 2e-2}, "mamba")
    run = train(job)
    models = [load_plain(orchestrator.export(run, tmp_path / "merged", merge=True, quiet=True))]
    if targets is None:
        models.append(peft.PeftModel.from_pretrained(load_plain(job.model.path), run.model_path))
    for model in models:
        assert mean_loss(model, tiny_rows["eval"]).item() == pytest.approx(run.summary["eval"]["loss"], rel=1e-5)
    assert run.summary["eval"]["loss"] < 0.99 * run.summary["eval_before"]["loss"]


def fail(_):
    raise ImportError("selective_scan_cuda.so: undefined symbol\nmore")


@FAMILIES
@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        (fused_modules(fail), "scan is broken (ImportError: selective_scan_cuda.so: undefined symbol)"),
        (fused_modules(lambda y: y * 1.1), "scan gives wrong results (off by 10%"),
        (fused_modules(lambda y: y + (y - y.detach()) / 4), "scan gives wrong results (off by 25%"),
        (fused_modules(lambda y: y * torch.nan), "scan gives wrong results"),
    ],
    ids=["broken", "wrong outputs", "wrong gradients", "not finite"],
)
def test_kernels_that_do_not_work_are_named_once_or_refused(tiny_job, monkeypatch, family, modules, cause):
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    job = tiny_job({"train.steps": 1, "data.eval": None}, family)
    outcome = train_here(assign(job))
    (message,) = (notice.message for notice in outcome.of(Notice) if "mamba-ssm's" in notice.message)
    assert cause in message and "slower" in message and "pip install" in message and len(outcome.curve) == 2
    assert cause in str(train_here(assign(job, kernels="fused")).error)


def test_insisting_on_mamba_ssm_where_it_is_missing_is_refused(tiny_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)
    error = train_here(assign(tiny_job(family="mamba"), kernels="fused")).error
    assert "mamba-ssm is not installed" in str(error) and "pip install" in str(error)


def test_fused_kernels_are_refused_for_a_model_that_has_none(tiny_job, train):
    with pytest.raises(JobError, match="there are no fused kernels for this model"):
        train(tiny_job({"plan.kernels": "fused"}))


NATIVE = {
    "mamba": {"ssm_cfg": {"d_state": CONFIGS["mamba"]["state_size"]}},
    "mamba2": {"ssm_cfg": {"layer": "Mamba2", "d_state": 6, "headdim": 16, "ngroups": 2}, "d_intermediate": 0},
}


def native_copy(plain, folder, **keys):
    folder.mkdir()
    config = {"d_model": 32, "n_layer": 2, "vocab_size": 259, "pad_vocab_size_multiple": 8, "rms_norm": True, **keys}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name.replace("embeddings", "embedding"): value for name, value in plain.state_dict().items()}
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


@FAMILIES
def test_a_native_checkpoint_loads_as_it_is_and_needs_a_tokenizer_only_to_run(tiny_job, tiny_model, tmp_path, family):
    plain = load_plain(tiny_model(family, vocab_size=264, tie_word_embeddings=True))
    job = tiny_job({"model.path": native_copy(plain, tmp_path / "native", **NATIVE[family])})
    ours, tokens = ModelLoader(job, ignore).load(torch.device("cpu")).model, torch.tensor([[3, 1, 4, 1, 5]])
    torch.testing.assert_close(ours(tokens).logits, plain(tokens).logits)
    assert orchestrator.plan(job.replace({"data.max_length": 32})).fits
    with pytest.raises(JobError, match=r"has no tokenizer.*model.tokenizer: EleutherAI/gpt-neox-20b"):
        orchestrator.check(job, quiet=True)
    named = job.replace({"model.tokenizer": tiny_model(family), "train.steps": 1})
    assert train_here(assign(named)).error is None
    assert type(load_plain(f"{job.output.path}/model")) is type(plain)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"d_model": 32, "n_layer": 2, "vocab_size": 9, "attn_layer_idx": [1]}, "has attn_layer_idx, which"),
        ({"d_model": 32, "n_layer": 2, "vocab_size": 9, "ssm_cfg": {"d_ssm": 4}}, "has ssm_cfg.d_ssm, which"),
        ({"d_model": "wide", "n_layer": 2, "vocab_size": None}, "is no valid config of Mamba"),
        ({"layers": 2}, "names no model_type, and is not Mamba's native config"),
        ({"model_type": "novel"}, "its model_type, 'novel', is unknown.*imports"),
    ],
)
def test_a_config_of_no_known_model_is_refused(tiny_job, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(JobError, match=message):
        orchestrator.plan(tiny_job({"model.path": tmp_path}))
