"""Jobs on text with multimodal models. `test_published.py` trains and exports each listed family."""

import functools
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

import orchestrator
from orchestrator import JobError
from orchestrator.models import skeleton
from orchestrator.models.adapters import adapted_layers
from orchestrator.models.config import load_config
from orchestrator.models.loading import ModelLoader, weightless_model
from orchestrator.spec.events import ignore
from tests.support.published import PUBLISHED, load_published, published_config, save_published, stored_weights
from tests.support.ranks import assign, checkpoint_of, train_here
from tests.support.reference import mean_loss
from tests.support.tiny import CONFIGS, byte_tokenizer

WITH_TOWERS = [name for name, published in PUBLISHED.items() if published.towers]
TOKENS = torch.arange(40, 60)[None]
LORA = {"adapter": {"type": "lora", "rank": 4}}

TEXT = {**CONFIGS["llama"], "vocab_size": 288, "tie_word_embeddings": False}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP = {**TOWER, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 4}
UNLISTED = {
    "llava": {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": CLIP, "image_token_index": 280},
    # It has a bare parameter beside its tower.
    "llava_next": {"text_config": {**TEXT, "model_type": "mistral"}, "vision_config": CLIP, "image_token_index": 280},
    "qwen2_5_vl": {
        "text_config": {**TEXT, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2},
    },
    "voxtral": {"text_config": TEXT, "audio_config": {**TOWER, "num_mel_bins": 8, "max_source_positions": 8}},
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def folder(name, **changes):
        return str(save_published(tmp_path_factory.mktemp(name), name, **changes))

    return folder


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def load_strictly(folder):
    model, report = transformers.AutoModelForMultimodalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_q_proj_selects_the_language_model_alone(tiny_job, tmp_path, name):
    published_config(name).save_pretrained(tmp_path)
    job = tiny_job({"model.path": str(tmp_path), "adapter": {"type": "lora", "targets": ["q_proj"]}})
    model = weightless_model(job.with_defaults())
    assert type(model) is PUBLISHED[name].model_class
    assert adapted_layers(model) and all("language_model." in layer for layer in adapted_layers(model))
    assert not [weight for weight, _ in model.named_parameters() if weight.startswith(PUBLISHED[name].towers)]


def test_an_adapter_of_many_layers_leaves_the_towers_alone_in_plain_peft(tiny_job, published, train):
    """PEFT shortens a list of 20 targets or more to names such as `q_proj`, which the tower has too."""
    base = published("mistral3", num_hidden_layers=3)
    run = train(tiny_job({"model.path": base, **LORA, "train.steps": 2}))
    model = peft.PeftModel.from_pretrained(load_published(base, "mistral3"), Path(run.path, "model"))
    loaded = peft.get_peft_model_state_dict(model)
    assert len(loaded) == 2 * 7 * 3
    torch.testing.assert_close(loaded, stored_weights(Path(run.path, "model")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llava", *(pytest.param(it, marks=pytest.mark.slow) for it in list(UNLISTED)[1:])])
def test_an_unlisted_model_trains_and_keeps_its_towers(tiny_job, tiny_rows, train, tmp_path, name):
    torch.manual_seed(0)
    base = transformers.AutoModelForMultimodalLM.from_config(transformers.AutoConfig.for_model(name, **UNLISTED[name]))
    base.save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    run = train(tiny_job({"model.path": str(tmp_path / "base"), **LORA}))
    merged = load_strictly(orchestrator.export(run, tmp_path / "merged", merge=True, quiet=True))
    assert type(merged) is type(base)
    assert mean_loss(merged, tiny_rows["eval"]).item() == pytest.approx(run.summary["eval"]["loss"], rel=1e-4)
    changed = [it for it, weight in merged.state_dict().items() if not torch.equal(weight, base.state_dict()[it])]
    assert changed and all("language_model." in weight for weight in changed)


def test_a_model_that_is_trained_from_scratch_is_saved_with_towers(tiny_job, published, train):
    run = train(tiny_job({"model.path": published("gemma4"), "model.init": "random", "train.steps": 2}))
    saved = load_strictly(Path(run.path, "model"))
    assert all(weight.isfinite().all() for weight in saved.parameters())
    assert saved.model.vision_tower.patch_embedder.input_proj.weight.std() > 0


def test_the_model_card_loads_the_published_class_with_the_overrides(tiny_job, tiny_rows, published, train, tmp_path):
    base = published("gemma3")
    run = train(tiny_job({"model.path": base, "model.config": {"sliding_window": 3}, **LORA, "train.steps": 2}))
    for merge in (False, True):
        folder = Path(orchestrator.export(run, tmp_path / str(merge), merge=merge, quiet=True))
        (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
        names = {"folder": str(folder)}
        exec(code.replace(repr(Path(base).name), repr(base)), names)  # the card names no local path
        assert names["model"].config.text_config.sliding_window == 3
        loss = mean_loss(names["model"], tiny_rows["eval"]).item()
        assert loss == pytest.approx(run.summary["eval"]["loss"], rel=1e-4)
        assert (folder / "preprocessor_config.json").is_file()


def test_overrides_reach_the_language_model(tiny_job, published):
    def config_with(overrides):
        return load_config(tiny_job({"model.path": published("qwen3_5"), "model.config": overrides}).model)

    assert config_with({"attention_dropout": 0.25}).text_config.attention_dropout == 0.25
    with pytest.raises(JobError, match="Did you mean 'attention_dropout'"):
        config_with({"atention_dropout": 0.25})
    with pytest.raises(JobError, match="Give the language model's keys"):
        config_with({"text_config": {"attention_dropout": 0.25}})


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_an_adapter_of_the_text_only_class_can_be_continued(tiny_job, published, tmp_path, name):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(published(name))
    assert type(text_only) is not PUBLISHED[name].model_class
    adapted = peft.get_peft_model(text_only, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    job = tiny_job({"model.path": published(name), "adapter": {"path": str(tmp_path)}})
    model = ModelLoader(job.with_defaults(), ignore).load(torch.device("cpu")).model
    torch.testing.assert_close(logits(model), logits(adapted), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits(model), logits(load_published(published(name), name)), atol=1e-3)


@pytest.mark.parametrize(("name", "method"), [("qwen3_5", LORA), pytest.param("llama4", {}, marks=pytest.mark.slow)])
def test_a_checkpoint_of_the_text_only_class_resumes(tiny_job, published, monkeypatch, name, method):
    """0.1.0 built that class, so its checkpoints have other names."""
    settings = {"model.path": published(name), **method, "data.eval": None, "output.checkpoint_every": 2}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(skeleton, "is_published_with_towers", lambda config: False)
        unbroken = train_here(assign(tiny_job(settings)))
    checkpoint = checkpoint_of(unbroken, step=2)
    assert not [weight for file in checkpoint.manifest.files for weight in file.slices if "language_model" in weight]
    resumed = train_here(replace(assign(tiny_job(settings)), resume_from=checkpoint))
    assert resumed.curve == pytest.approx(unbroken.curve[2:4] + unbroken.curve[6:], rel=1e-5)


def test_an_adapter_with_weights_for_a_tower_is_refused(tiny_job, published, tmp_path):
    model = load_published(published("gemma3"), "gemma3")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(JobError, match=r"also adapts a tower \(model.vision_tower"):
        orchestrator.plan(tiny_job({"model.path": published("gemma3"), "adapter": {"path": str(tmp_path)}}), gpu="T4")


@pytest.mark.parametrize("has_own_template", [False, True])
def test_the_processors_template_is_kept_unless_it_would_hide_the_tokenizers(
    tiny_job, published, train, tmp_path, has_own_template
):
    base = shutil.copytree(published("mistral3"), tmp_path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    if has_own_template:
        (base / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    run = train(tiny_job({"model.path": str(base), **LORA, "train.steps": 1, "train.warmup": 0, "data.eval": None}))
    assert Path(run.path, "model", "chat_template.json").is_file() != has_own_template


def test_a_model_without_a_head_for_text_is_refused_by_plan(tiny_job, tmp_path):
    transformers.AutoConfig.for_model("blip", text_config=TOWER, vision_config=TOWER).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(JobError, match="has no output head for text"):
        orchestrator.plan(tiny_job({"model.path": str(tmp_path)}), gpu="T4")


def test_gemma_3_12b_is_counted_without_its_tower(shared, tiny_job):
    folder = shared / "reference/architectures/gemma-3-12b"
    with torch.device("meta"):
        alone = transformers.Gemma3ForCausalLM(transformers.AutoConfig.from_pretrained(folder).text_config)
    model = weightless_model(tiny_job({"model.path": str(folder)}).with_defaults())
    assert model.num_parameters() == alone.num_parameters()
