"""`adapter.path`: starting from an adapter that has been trained."""

import json
import os

import peft
import pytest
import torch

import orchestrator
from orchestrator import JobError
from orchestrator.models.loading import ModelLoader, weightless_model
from orchestrator.spec.events import ignore
from tests.support.architectures import save_architecture
from tests.support.planning import bare_job
from tests.support.tiny import load_plain

TOKENS = torch.tensor([[5, 9, 7, 30]])
CONFIGS = {
    "lora": peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], layers_to_transform=[1]),
    "rslora": peft.LoraConfig(r=4, use_rslora=True, target_modules=["v_proj"]),
    "gaussian": peft.LoraConfig(r=2, init_lora_weights="gaussian", target_modules=["v_proj"]),
    "orthogonal": peft.LoraConfig(r=2, init_lora_weights="orthogonal", target_modules=["v_proj"]),
    "mica": peft.LoraConfig(r=2, init_lora_weights="mica", target_modules=["v_proj"]),
    "dora": peft.LoraConfig(r=2, use_dora=True, target_modules=["o_proj"]),
    "ia3": peft.IA3Config(target_modules=["k_proj", "up_proj"], feedforward_modules=["up_proj"]),
}


def saved_by_peft(model, kind, folder):
    wrapped = peft.get_peft_model(load_plain(model), CONFIGS[kind])
    for weight in (weight for weight in wrapped.parameters() if weight.requires_grad):
        weight.data += torch.randn_like(weight) / 4
    wrapped.save_pretrained(folder)
    return wrapped


def loaded(job):
    return ModelLoader(job.with_defaults(), ignore).load(torch.device("cpu")).eval().model


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_of_peft_gives_its_own_logits(tiny_job, tiny_model, tmp_path, kind):
    theirs = saved_by_peft(tiny_model(), kind, tmp_path)
    ours = loaded(tiny_job({"adapter": {"path": tmp_path}}))
    torch.testing.assert_close(ours(input_ids=TOKENS).logits, theirs(input_ids=TOKENS).logits)


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_4", "olora", "OLoRA"])
def test_an_adapter_that_rewrote_its_base_is_refused_until_it_is_converted(tiny_job, tiny_model, tmp_path, init):
    settings = peft.LoraConfig(r=2, init_lora_weights=init, target_modules=["v_proj"])
    theirs = peft.get_peft_model(load_plain(tiny_model()), settings)
    theirs.save_pretrained(tmp_path / "raw")
    with pytest.raises(JobError, match=rf"init_lora_weights: {init}.*Convert it to plain LoRA"):
        orchestrator.check(tiny_job({"adapter": {"path": tmp_path / "raw"}}), quiet=True)

    settings.init_lora_weights = True  # PEFT's own way to convert, which the message names
    theirs.save_pretrained(tmp_path / "initial")
    settings.init_lora_weights = init
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.data += torch.randn_like(weight) / 4
    expected = theirs(input_ids=TOKENS).logits
    theirs.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    ours = loaded(tiny_job({"adapter": {"path": tmp_path / "plain"}}))
    torch.testing.assert_close(ours(input_ids=TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": init} for init in ("corda", "loftq", "lora_ga", "astra", "one_of_next_year")),
        {"use_qalora": True},
        {"kasa_config": {"beta": 1}},
        {"rank_pattern": {"q_proj": 1}},
        {"an_option_of_next_year": True},
    ],
)
def test_no_option_that_changes_what_an_adapter_computes_is_ignored(tiny_job, tiny_model, tmp_path, change):
    saved_by_peft(tiny_model(), "lora", tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(JobError, match=next(iter(change))):
        tiny_job({"adapter": {"path": tmp_path}})


def test_a_t_few_file_scales_keys_values_and_the_gated_layer(tiny_job, tiny_model, tmp_path):
    plain, vectors = load_plain(tiny_model("t5")), {}
    for name, layer in plain.named_modules():
        if name.endswith((".k", ".v", ".wi_1")):
            vectors[f"{name}.multi_lora_b"] = torch.nn.Parameter(1 + torch.randn(layer.out_features, 1) / 4)
            layer.weight.data *= vectors[f"{name}.multi_lora_b"].data
    torch.save(vectors, tmp_path / "finish.pt")
    ours, inputs = loaded(tiny_job({"adapter.path": tmp_path / "finish.pt"}, "t5")), {"decoder_input_ids": TOKENS}
    torch.testing.assert_close(ours(TOKENS, **inputs).logits, plain(TOKENS, **inputs).logits, atol=1e-4, rtol=1e-4)


def test_ia3_on_t0_trains_about_a_million_weights(tmp_path):
    job = bare_job(save_architecture(tmp_path, "t0-11b"), {"adapter": "ia3", "train.precision": "bf16"})
    trained = {name: it.numel() for name, it in weightless_model(job).named_parameters() if it.requires_grad}
    assert sum(trained.values()) == 24 * (2 * 4096 + 10240) + 24 * (4 * 4096 + 10240) == 1_081_344
    assert {name.split(".")[-3] for name in trained} == {"k", "v", "wi_1"}


def test_a_pickle_that_would_run_code_is_refused(tiny_job, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"a.multi_lora_b": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(JobError, match=r"adapter.path: .* holds more than tensors"):
        orchestrator.check(tiny_job({"adapter.path": tmp_path / "trap.pt"}, "t5"), quiet=True)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("family", "changes", "keys", "message"),
    [
        ("gpt2", {}, {}, "made for another model: it adapts model.layers.1.mlp.down_proj, which this one lacks"),
        (
            "llama",
            {"hidden_size": 48},
            {},
            r"made for another model: .* has shape \[3, 32\], not \[3, 48\].*model.path",
        ),
        ("llama", {}, {"adapter.rank": 8}, "adapter.rank is 8, but .* has 3"),
        ("llama", {}, {"adapter.type": "ia3"}, "adapter.type is ia3, but .* has lora"),
        ("llama", {}, {"adapter.targets": ["q_proj"]}, "has its targets already"),
    ],
)
def test_an_adapter_that_does_not_suit_is_refused(tiny_job, tiny_model, tmp_path, family, changes, keys, message):
    saved_by_peft(tiny_model(), "lora", tmp_path)
    with pytest.raises(JobError, match=message):
        job = tiny_job({"model.path": tiny_model(family, **changes), "adapter": {"path": tmp_path}, **keys})
        orchestrator.check(job, quiet=True)
