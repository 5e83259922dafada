import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import orchestrator
from orchestrator import DataError, JobError
from orchestrator.models.families.hgrn_bit import bit_layers
from orchestrator.models.loading import ModelLoader, weightless_model
from orchestrator.spec.events import ignore
from orchestrator.tasks.next_token import DecoderOnly
from tests.data.helpers import FLAN, GPT2, written
from tests.support.planning import bare_job
from tests.support.ranks import assign, train_all
from tests.support.reference import reference_curve
from tests.support.tiny import load_plain

CPU = torch.device("cpu")
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n"
PLAIN_LOADER = """
import json, sys, torch, transformers
sys.modules["orchestrator"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
tokens = model.generate(**tokenizer("ab=", return_tensors="pt"), max_new_tokens=8)
print(json.dumps(tokenizer.decode(tokens[0, 3:], skip_special_tokens=True).strip()))
"""


@pytest.mark.parametrize("way", ["the model's own loss", "the engine's, recomputed"])
def test_logits_loss_and_gradients_match_the_originals(shared, way):
    folder = shared / "reference/hgrn_bit"
    network = ModelLoader(bare_job(folder, {"train.precision": "fp32"}), ignore).load(CPU)
    expected, gradients = load_file(folder / "io.safetensors"), load_file(folder / "grads.safetensors")
    tokens = expected["input_ids"]
    outputs = network.model(tokens, labels=tokens)
    loss = outputs.loss
    if way.startswith("the engine"):
        network.recompute(1.0)
        network.scorer.chunk_tokens = 5
        batch = DecoderOnly().collate([{"input_ids": row, "trained": [0] + [1] * 11} for row in tokens.numpy()])
        loss = DecoderOnly().loss_sum(network, batch) / 22
    loss.backward()
    found = {name: weight.grad for name, weight in network.model.named_parameters()}
    torch.testing.assert_close(found, gradients, rtol=0, atol=1e-4)
    torch.testing.assert_close(
        (outputs.logits, loss), (expected["logits"], expected["loss"].squeeze()), rtol=0, atol=1e-4
    )


def test_the_370m_config_has_the_originals_number_of_parameters(shared):
    model = weightless_model(bare_job(shared / "reference/architectures/hgrn-bit-370m", {"train.precision": "bf16"}))
    assert sum(weight.numel() for weight in model.parameters()) == 374_108_160


def test_the_scan_and_its_gradients_equal_a_loop_across_chunks(monkeypatch):
    monkeypatch.setattr(bit_layers, "_TOKENS_IN_A_CHUNK", 20)
    generator = torch.Generator().manual_seed(0)
    gates, inputs, weights = (torch.rand(2, 45, 3, generator=generator, requires_grad=True) for _ in range(3))
    states = [torch.rand(2, 3, generator=generator)]
    for t in range(45):
        states.append(gates[:, t] * states[-1] + inputs[:, t])
    both = (bit_layers.GatedScan()(gates, inputs, states[0]), torch.stack(states[1:], dim=1))
    torch.testing.assert_close(*((it, torch.autograd.grad(it, (gates, inputs), weights)) for it in both))


def test_a_bit_layer_keeps_one_byte_for_each_input_besides_the_input_itself():
    layer, inputs, kept = bit_layers.BitLinear(64, 64), torch.randn(500, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        layer(inputs)
    own = {tensor.data_ptr() for tensor in (inputs, *layer.parameters())}
    assert sum(tensor.nbytes for tensor in kept if tensor.data_ptr() not in own) == 500 * (64 + 2 * 4)


def test_cached_generation_from_padded_prompts_equals_whole_passes(tiny_model):
    model, prompts = load_plain(tiny_model("hgrn_bit")), torch.tensor([[0, 0, 0, 5, 9], [4, 8, 15, 16, 23]])
    lengths = []
    model.model.norm.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    written = model.generate(prompts, attention_mask=prompts > 0, **options)
    assert lengths == [5, 1, 1, 1, 1, 1]
    for row, padding in enumerate((3, 0)):
        whole = model(written.sequences[row : row + 1, padding:-1], use_cache=False).logits[0, -6:]
        torch.testing.assert_close(torch.stack(written.logits)[:, row], whole, rtol=0, atol=1e-4)


def test_zero_3_learns_what_a_plain_loop_does_one_row_at_a_time(tiny_job, tiny_rows):
    jobs = {name: tiny_job({"adapter": name}, "hgrn_bit") for name in (None, "lora")}
    outcomes = train_all(
        {name: assign(job, workers=2, zero=3, micro_batch=2, recompute=0.5) for name, job in jobs.items()}
    )
    for outcome in outcomes.values():
        assert outcome.curve == pytest.approx(reference_curve(outcome.assignment.job, tiny_rows["train"]), rel=1e-4)


@pytest.fixture
def scratch_job(tiny_job, tiny_model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "hgrn_bit", "hidden_size": 32, "num_hidden_layers": 2}')
    return tiny_job({"model": {"path": tmp_path, "init": "random", "tokenizer": tiny_model()}})


def test_new_weights_suit_the_tokenizer_and_start_near_a_uniform_guess(scratch_job):
    model = ModelLoader(scratch_job, ignore).load(CPU).model
    tokens = torch.randint(259, (4, 50), generator=torch.Generator().manual_seed(0))
    assert (model.config.vocab_size, model.config.eos_token_id) == (259, 0)
    assert functional.cross_entropy(model(tokens).logits.mT, tokens).item() == pytest.approx(math.log(259), rel=0.01)
    assert weightless_model(scratch_job.replace({"model.config.vocab_size": 300})).lm_head.out_features == 300


def test_it_learns_from_scratch_and_its_export_needs_only_transformers(scratch_job, train, tmp_path, monkeypatch):
    rows = [{"question": "ab", "answer": "cdcd"}, {"question": "b", "answer": "e"}]
    run = train(scratch_job.replace({"data.train": rows, "train.steps": 60, "train.learning_rate": 2e-2}))
    assert orchestrator.predict(run, rows, quiet=True)["prediction"].tolist() == ["cdcd", "e"]
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    command = [sys.executable, "-c", PLAIN_LOADER, orchestrator.export(run, tmp_path / "out", quiet=True)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout) == "cdcd", done.stderr


def test_an_adapter_is_exported_but_not_merged_into_ternary_weights(tiny_job, train, tmp_path):
    run = train(tiny_job({"adapter": "lora", "train.steps": 1}, "hgrn_bit"))
    with pytest.raises(JobError, match="cannot be merged"):
        orchestrator.export(run, tmp_path / "out", merge=True, quiet=True)
    orchestrator.export(run, tmp_path / "out", quiet=True)
    assert (tmp_path / "out/adapter_model.safetensors").exists()


def test_an_english_tokenizer_on_japanese_gets_a_warning_or_an_error(scratch_job, tmp_path):
    job = scratch_job.replace({"task": "text", "data": {"train": written(tmp_path / "cat.txt", JAPANESE * 20)}})
    (notice,) = orchestrator.check(job.replace({"model.tokenizer": GPT2}), quiet=True).notices
    assert notice.warning and "tokens for each character" in notice.message and "model.tokenizer" in notice.message
    with pytest.raises(DataError, match=r"of its text is unknown to the tokenizer.*model.tokenizer"):
        orchestrator.check(job.replace({"model.tokenizer": FLAN}), quiet=True)


def test_a_setting_that_is_not_implemented_is_refused(scratch_job):
    with pytest.raises(JobError, match="use_short_conv is True, and only False is implemented"):
        orchestrator.plan(scratch_job.replace({"model.config.use_short_conv": True}))
