"""Packed examples never see one another, and it is the self-check that says which models can be packed."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import orchestrator
from orchestrator import JobError
from orchestrator.models import attention
from orchestrator.models.families.table import family_of
from orchestrator.models.kernels.table import Setting, install, preferred
from orchestrator.models.network import Network
from orchestrator.models.self_check import prepare_for_packing, why_not_packable
from orchestrator.planner.traced_model import RowShape
from orchestrator.spec.extensions import register_model
from orchestrator.tasks.next_token import DecoderOnly, PackedDecoder
from tests.support.decoders import DENSE, RECURRENT, UNLISTED, config_of
from tests.support.published import PUBLISHED
from tests.support.tiny import CONFIGS, byte_tokenizer


def loss_and_gradients(network, task, batches):
    loss = sum(task.loss_sum(network, task.collate(batch)) for batch in batches)
    return loss, *torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", [*PUBLISHED, *RECURRENT, *DENSE, *UNLISTED])
def test_packed_with_our_layers_and_kernels_equals_one_at_a_time_in_plain_transformers(monkeypatch, name):
    """The longest example passes the windows, the chunks, and the lengths from which queries are scaled."""
    monkeypatch.setattr(attention, "_QUERIES_IN_A_BLOCK", 16)
    torch.manual_seed(0)
    config = config_of(name, **({"sliding_window": 5} if name in ("mistral", "starcoder2", "cohere2", "olmo3") else {}))
    network = Network(AutoModelForCausalLM.from_config(config))
    examples = [
        RowShape(n, 0, n // 2).example() | {"input_ids": torch.randint(259, (n,)).numpy()} for n in (9, 2, 37, 9)
    ]
    expected = loss_and_gradients(network, DecoderOnly(), [[example] for example in examples])
    if replace_modules := family_of(config).replace_modules:
        replace_modules(network.model)
    assert why_not_packable(network.model) is None
    prepare_for_packing(network.model)
    install(network, preferred(network, Setting(packing=True)))
    network.recompute(0.5)
    torch.testing.assert_close(loss_and_gradients(network, PackedDecoder(), [examples]), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(loss_and_gradients(network, DecoderOnly(), [examples]), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek_v3", "llama4"])
def test_our_attention_generates_from_padded_prompts_what_transformers_does(name):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of(name)).eval()
    prompts = torch.randint(1, 259, (2, 11))
    prompts[0, :4] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cases = [(prompts, prompts > 0), (prompts[1:, :3], None)]
    expected = [model.generate(tokens, attention_mask=mask, **options).logits for tokens, mask in cases]
    attention.use_own_attention(model)
    found = [model.generate(tokens, attention_mask=mask, **options).logits for tokens, mask in cases]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def job_with_a_changed_llama(tiny_job, folder, name, change):
    """The model is of a family that no table knows. `change` gets each new one."""
    config_class = type(f"{name}Config", (LlamaConfig,), {"model_type": name})

    def build(model, config):
        LlamaForCausalLM.__init__(model, config)
        change(model)

    register_model(type(f"{name}ForCausalLM", (LlamaForCausalLM,), {"config_class": config_class, "__init__": build}))
    config_class(**CONFIGS["llama"]).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return tiny_job({"model.path": folder, "model.init": "random"})


def add_the_token_before(model):
    def shifted(_layer, _inputs, hidden):
        return hidden + 0.01 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))

    model.model.layers[-1].mlp.register_forward_hook(shifted)


def scale_by_the_place_in_the_row(model):
    def scaled(_layer, _inputs, hidden):
        return hidden * (1 + torch.arange(hidden.shape[1])[:, None] / 100)

    model.model.layers[0].mlp.register_forward_hook(scaled)


def drop_the_layout(model):
    def without(_layer, arguments, options):
        return arguments, options | {"packed": None}

    model.model.layers[-1].self_attn.register_forward_pre_hook(without, with_kwargs=True)


def test_a_sound_model_that_no_table_knows_is_packed(tiny_job, tmp_path):
    job = job_with_a_changed_llama(tiny_job, tmp_path, "sound", lambda _model: None)
    assert orchestrator.plan(job.replace({"plan.packing": True})).fits


@pytest.mark.parametrize("change", [add_the_token_before, scale_by_the_place_in_the_row, drop_the_layout])
def test_plan_finds_a_model_that_would_leak_or_lose_its_positions(tiny_job, tmp_path, change):
    job = job_with_a_changed_llama(tiny_job, tmp_path, change.__name__, change)
    with pytest.raises(JobError, match=r"plan\.packing: .*cannot keep packed examples apart"):
        orchestrator.plan(job.replace({"plan.packing": True}))


def see_the_next_token(model):
    model.model.norm.register_forward_hook(lambda _layer, _inputs, hidden: hidden + hidden.roll(-1, dims=1))


def alter_the_logits(model):
    def cubed(_model, _inputs, outputs):
        outputs.logits = outputs.logits**3

    model.register_forward_hook(cubed)


@pytest.mark.parametrize(
    ("change", "words"), [(see_the_next_token, "sees later tokens"), (alter_the_logits, "alters its logits")]
)
def test_plan_refuses_a_model_that_would_be_trained_wrongly(tiny_job, tmp_path, change, words):
    with pytest.raises(JobError, match=words):
        orchestrator.plan(job_with_a_changed_llama(tiny_job, tmp_path, change.__name__, change))


def test_what_cannot_be_packed_is_padded_and_a_pin_is_refused(tiny_job, train):
    keys = {"train.steps": 1, "data.eval": None}
    assert not train(tiny_job(keys, "t5")).summary["plan"]["packing"]
    with pytest.raises(JobError, match=r"plan\.packing: .*t5 models cannot"):
        train(tiny_job(keys | {"plan.packing": True}, "t5"))


def test_a_run_packs_unless_told_not_to_and_answers_the_same(tiny_job, train):
    packed, padded = (
        train(tiny_job({"output.eval_generate": 3, "plan.packing": pin})).summary for pin in (None, False)
    )
    assert (packed["plan"]["packing"], padded["plan"]["packing"]) == (True, False)
    assert packed["eval"]["loss"] == pytest.approx(padded["eval"]["loss"], rel=1e-5)
    assert packed["eval"]["samples"] == padded["eval"]["samples"]
