"""`model.new_tokens`, larger tokenizers, `adapter.also_train` and `adapter.rslora`, from the job to plain PEFT."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import orchestrator
from orchestrator import JobError
from orchestrator.commands.trained.weights import trained
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import Notice, Stepped, ignore
from tests.support.published import save_published, stored_weights
from tests.support.ranks import assign, train_all, train_here
from tests.support.tiny import VOCABULARY, altered_copy, byte_tokenizer, load_plain, uneven_rows, write_rows

TOKENS = ["<ticket>", "<eol>"]
TICKET, EOL = VOCABULARY, VOCABULARY + 1
LORA = {"type": "lora", "rank": 4}
TABLES = {**LORA, "also_train": ["embed_tokens", "lm_head"]}
CPU = torch.device("cpu")

# The family, changes to its config, and the adapter.
CASES = {
    "tied-lora": ("llama", {}, LORA),
    "untied-lora": ("llama", {"tie_word_embeddings": False}, {**LORA, "rslora": True}),
    "tied-tables": ("llama", {}, {**LORA, "also_train": ["embed_tokens", "norm"]}),
    "untied-head": ("llama", {"tie_word_embeddings": False}, {**LORA, "also_train": ["lm_head"]}),
    "tied-full": ("llama", {}, None),
    "scaled-lora": ("gemma2", {}, LORA),
    "untied-full": ("llama", {"tie_word_embeddings": False}, None),
    "gpt2-dora": ("gpt2", {}, {**LORA, "type": "dora"}),
    "ia3-tables": ("llama", {"tie_word_embeddings": False}, {"type": "ia3", "also_train": TABLES["also_train"]}),
    "bias-lora": (
        "phi",
        {
            "vocab_size": VOCABULARY,
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 32,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        LORA,
    ),
    "t5-lora": ("t5", {}, LORA),
    "bart-lora": ("bart", {}, LORA),
    "mamba-lora": ("mamba", {}, LORA),
    "mixture-rslora": ("mixtral", {}, {**LORA, "rslora": True, "also_train": ["gate"]}),
}
QUICK = ("scaled-lora", "untied-lora", "tied-tables", "tied-full")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    marked = [{"question": f"<ticket>{row['question']}", "answer": f"{row['answer']}<eol>"} for row in uneven_rows(9)]
    return str(write_rows(tmp_path_factory.mktemp("marked") / "rows.jsonl", marked))


@pytest.fixture(scope="module")
def job_of(tiny_job, tiny_model, rows):
    def job(case, keys=None):
        family, changes, adapter = CASES[case]
        own = {"model.path": str(tiny_model(family, **changes)), "model.new_tokens": TOKENS, "adapter": adapter}
        return tiny_job({**own, "data.train": rows, "data.eval": None, "train.steps": 3, **(keys or {})})

    return job


def logits(model, tokens=(TICKET, 70, 71, EOL, 72)):
    inputs = {"input_ids": torch.tensor([tokens])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model.eval()(**inputs).logits


def own_logits(run, *tokens):
    with trained(str(run.path), "last", trust_code=False) as weights:
        return logits(weights.loader(ignore).load(CPU).model, *tokens)


def by_its_card(folder, base):
    """Runs the code of an export's model card."""
    code = re.search("```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    names = {"folder": str(folder)}
    exec(code.replace(repr(Path(base).name), repr(str(base))), names)
    return names["model"], names["tokenizer"]


def run_here(job):
    return orchestrator.run(job, ray=False, quiet=True)


@pytest.mark.parametrize(
    "case", [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_new_rows_train_and_survive_every_export(case, job_of, tmp_path):
    job = job_of(case)
    start = ModelLoader(job.with_defaults(), ignore).load(CPU).model
    run = run_here(job)
    expected = own_logits(run)
    assert expected.shape[-1] == VOCABULARY + 2
    merges = [False, True] if job.adapter else [False]
    if case == "t5-lora":  # its config ties the head, and its files do not
        with pytest.raises(JobError, match="Add --merge"):
            orchestrator.export(run, tmp_path / "adapter", quiet=True)
        merges = [True]
    for merge in merges:
        folder = orchestrator.export(run, tmp_path / f"merged-{merge}", merge=merge, quiet=True)
        model, tokenizer = by_its_card(folder, job.model.path)
        assert tokenizer.encode("<ticket><eol>") == [TICKET, EOL]
        assert tokenizer.decode([EOL], skip_special_tokens=True) == "<eol>"
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = getattr(start, table)().weight, getattr(model, table)().weight
        assert not torch.allclose(before[TICKET], after[TICKET], atol=1e-3)
        assert torch.equal(before[:VOCABULARY], after[:VOCABULARY]) != before.requires_grad


def test_a_new_row_starts_as_the_mean_of_the_pieces_that_spelled_its_token(job_of):
    job = job_of("untied-full")
    base, model = load_plain(job.model.path), ModelLoader(job, ignore).load(CPU).model
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        stored, extended = base.get_parameter(name), model.get_parameter(name)
        assert torch.equal(extended[:VOCABULARY], stored)
        torch.testing.assert_close(extended[EOL], stored[byte_tokenizer().encode("<eol>")].mean(dim=0))


def test_every_plan_trains_the_rows_as_plain_peft_does(job_of, tmp_path):
    plans = {"plain": {"zero": 0}, "sharded": {"workers": 2, "zero": 3, "recompute": 1.0, "packing": True}}
    cases = ("tied-lora", "untied-lora", "tied-tables")
    outcomes = train_all({(case, name): assign(job_of(case), **plan) for case in cases for name, plan in plans.items()})
    for case in cases:
        assert outcomes[case, "sharded"].curve == pytest.approx(outcomes[case, "plain"].curve, rel=1e-4)
        plain, sharded = (
            stored_weights(Path(outcomes[case, name].assignment.job.output.path, "model")) for name in plans
        )
        torch.testing.assert_close(sharded, plain, rtol=0, atol=1e-4)

    # The gradient norm of a step from the saved adapter, which PEFT computes with its own layers.
    saved = Path(outcomes["tied-lora", "plain"].assignment.job.output.path, "model")
    row = write_rows(tmp_path / "row.jsonl", [{"question": "<ticket>a", "answer": "b<eol>"}])
    job = job_of("tied-lora", {"adapter": {"path": str(saved)}, "data.train": str(row), "train.batch_size": 1})
    model = peft.AutoPeftModelForCausalLM.from_pretrained(saved, is_trainable=True)
    tokens = torch.tensor([[TICKET, *byte_tokenizer().encode("a=b"), EOL, 0]])
    model(input_ids=tokens, labels=tokens.masked_fill(torch.arange(6) < 3, -100)).loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.requires_grad])
    assert run_here(job).metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("source", ["own", "named"])
def test_a_tokenizer_past_the_embeddings_gets_rows_and_the_run_resumes(source, job_of, train, tmp_path):
    job = job_of("tied-lora", {"model.new_tokens": None})
    folder = altered_copy(job.model.path, tmp_path / "extended", lambda weights: None)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(folder)
    job = job.replace({"model.path" if source == "own" else "model.tokenizer": folder, "output.checkpoint_every": 1})
    assert any("gets new rows" in notice.message for notice in orchestrator.check(job, quiet=True).notices)

    def interrupt(event):
        if isinstance(event, Stepped) and event.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(job, interrupt)
    run = run_here(job)
    by_name = run_here(job_of("tied-lora"))
    assert [step["loss"] for step in run.metrics] == pytest.approx([step["loss"] for step in by_name.metrics], rel=1e-5)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(Path(run.path, "model"))
    torch.testing.assert_close(logits(model), own_logits(run), rtol=1e-4, atol=1e-4)


def test_tokens_past_the_embeddings_that_the_data_lacks_leave_the_model_as_it_is(tiny_job, rows, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(tmp_path)
    run = run_here(tiny_job({"model.tokenizer": str(tmp_path), "train.steps": 1}))
    assert load_plain(Path(run.path, "model")).config.vocab_size == VOCABULARY
    with pytest.raises(JobError, match=r"--from: this data has tokens past the embeddings.* set model\.path"):
        job = tiny_job({"model.tokenizer": str(tmp_path), "data.train": rows})
        orchestrator.run(job, ray=False, quiet=True, from_run=run)


def test_a_new_token_that_no_example_has_is_named(job_of):
    notices = train_here(assign(job_of("tied-lora", {"model.new_tokens": ["<tiket>", "<eol>"]}))).of(Notice)
    assert notices[0].message == "model.new_tokens: no training example has '<tiket>'."


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_new_tokens_take_spare_rows_first(name, job_of, tmp_path):
    """Gemma 4 has a second table, of embeddings for each layer."""
    base = save_published(tmp_path / name, name)
    job = job_of("tied-lora", {"model.path": str(base)})
    run = run_here(job)
    model, _ = by_its_card(orchestrator.export(run, tmp_path / "adapter", quiet=True), base)
    torch.testing.assert_close(logits(model), own_logits(run), rtol=1e-4, atol=1e-4)
    assert logits(model).shape[-1] == transformers.AutoConfig.from_pretrained(base).get_text_config().vocab_size


@pytest.mark.parametrize("case", ["untied-lora", "tied-tables"])
def test_a_job_that_starts_from_the_run_inherits_its_tokens_and_all_that_it_trained(case, job_of):
    first = run_here(job_of(case))
    keys = {"adapter": {"path": str(first.path)}, "model.new_tokens": None, "train.learning_rate": 1e-12}
    second = run_here(job_of(case, keys))
    torch.testing.assert_close(own_logits(second), own_logits(first))
    configs = [json.loads(Path(run.path, "model/adapter_config.json").read_text()) for run in (first, second)]
    for key in ("use_rslora", "lora_alpha", "modules_to_save", "trainable_token_indices"):
        assert configs[0][key] == configs[1][key]
    assert configs[0]["use_rslora"] == (case == "untied-lora")


def test_a_classifier_with_new_tokens_loads_by_its_card(task_job, tmp_path):
    job = task_job("classification", {"adapter": LORA, "model.new_tokens": ["ab", "cd"]})
    run = run_here(job)
    model, _ = by_its_card(orchestrator.export(run, tmp_path / "adapter", quiet=True), job.model.path)
    torch.testing.assert_close(logits(model), own_logits(run), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"adapter": {**LORA, "also_train": ["embed_token"]}}, "matches no module .* Did you mean 'embed_tokens'"),
        ({"adapter": {**LORA, "also_train": ["mlp"], "targets": ["up_proj"]}}, "up_proj is adapted"),
        ({"adapter": {**LORA, "targets": ["lm_head"]}}, "go into adapter.also_train"),
        ({"adapter": {"type": "ia3", "rslora": True}}, "IA3 has no rslora"),
        ({"adapter": "ia3"}, r"adapter.also_train: \[embed_tokens\]"),
        ({"model.new_tokens": ["a"]}, "'a' is an ordinary token"),
        ({"model.new_tokens": [" "]}, "model.new_tokens"),
        ({"model.config": {"vocab_size": VOCABULARY}}, "unless model.config has a vocab_size"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_a_remedy(keys, words, job_of):
    with pytest.raises(JobError, match=words):
        run_here(job_of("tied-lora", keys))
