"""Public data sets, untouched: they pass `check` with their known row counts, get exact masks, and train."""

import json
import math
from pathlib import Path

import pytest

import orchestrator
from orchestrator import Job
from tests.data.helpers import GPT2, SMOL, encoded, job_for, records_of
from tests.tasks.encoders.helpers import answers_in, supervised, tokenizer_of
from tests.tasks.encoders.templates import TEMPLATES

CHAT_LOG_JOB = Path(__file__).parents[2] / "jobs" / "gpt2-chat-log.yaml"
CHATS, TOOL_CALLS = "chat_messages/kto_en_demo.json", "chat_messages/stock_toolcall_training.jsonl"
PAIRS = "preference_pairs/dpo_en_demo.json"

# File: rows, task, model and the keys of `data`.
DATA_SETS = {
    "alpaca_instructions/alpaca_en_demo.json": (999, "sft", SMOL, {}),
    CHATS: (300, "sft", SMOL, {}),
    TOOL_CALLS: (86, "sft", SMOL, {"chat_template": "chatml"}),
    "chat_messages/stock_toolcall_validation.jsonl": (10, "sft", SMOL, {"chat_template": "chatml"}),
    "gsm8k/train.jsonl": (3000, "sft", SMOL, {"prompt": "Question: {question}\nAnswer:", "completion": " {answer}"}),
    "tiny_shakespeare/input.txt": (40_000, "text", GPT2, {"max_length": 128}),
    "japanese_text/wagahaiwa_nekodearu.txt": (2000, "text", GPT2, {"max_length": 128}),
}
OF_OTHER_TASKS = {
    "banking77/train.csv": (10_003, "sft", GPT2, {"prompt": "{text}\n", "completion": "{category}"}),
    "fewglue_rte/train.jsonl": (32, "sft", GPT2, {"prompt": "{premise} {hypothesis}?", "completion": " {label}"}),
    "tweeteval_sentiment/test_text.txt": (6000, "text", GPT2, {}),
}


def job_on(name, shared, folder):
    _, task, model, data = (DATA_SETS | OF_OTHER_TASKS)[name]
    return job_for(model, folder, without_labels(shared) if name == CHATS else shared / "data" / name, task, **data)


def without_labels(shared):
    """Half of these chats are marked as bad answers, which sft refuses."""
    return [{"messages": row["messages"]} for row in json.loads((shared / "data" / CHATS).read_bytes())]


def test_chats_that_are_marked_as_bad_are_refused(shared, tmp_path):
    with pytest.raises(orchestrator.DataError, match="150 of 300 rows with label: false"):
        encoded(job_for(SMOL, tmp_path, shared / "data" / CHATS))


@pytest.mark.parametrize("name", DATA_SETS | OF_OTHER_TASKS)
def test_check_finds_every_row(shared, tmp_path, name):
    findings = orchestrator.check(job_on(name, shared, tmp_path), quiet=True)
    rows, task, _, _ = (DATA_SETS | OF_OTHER_TASKS)[name]
    assert findings.rows == rows
    assert task == "text" or (findings.examples, findings.truncated) == (rows, 0)
    assert "alpaca" not in name or findings.duplicates == 14


@pytest.mark.parametrize("name", [name for name, (_, task, _, _) in DATA_SETS.items() if task == "text"])
def test_blocks_hold_the_tokens_of_the_whole_file(shared, tmp_path, name):
    ids = [token for block in encoded(job_on(name, shared, tmp_path)).examples() for token in block["input_ids"]]
    text = (shared / "data" / name).read_text(encoding="utf-8").rstrip("\n")
    assert ids[:-1] == tokenizer_of(GPT2)(text).input_ids
    assert tokenizer_of(GPT2).decode(ids) == text + "<|endoftext|>"


def assistant_messages(path):
    text = path.read_text(encoding="utf-8")
    rows = json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines())
    return [message for row in rows for message in row["messages"] if message["role"] == "assistant"]


@pytest.mark.parametrize("name", [CHATS, TOOL_CALLS])
@pytest.mark.parametrize("template", TEMPLATES)
def test_trained_tokens_decode_to_exactly_the_assistants_text(shared, name, template):
    def written(message):
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return message.get("content", "") + "".join(f"{call['name']}({call['arguments']})" for call in calls)

    path, (text, answer) = shared / "data" / name, TEMPLATES[template]
    expected = [answer.format(written(message), eos="<|endoftext|>") for message in assistant_messages(path)]
    assert answers_in(GPT2, supervised(GPT2, records_of(path), text)) == expected


def test_every_chat_is_whole_under_default_settings(shared, tmp_path):
    examples = encoded(job_on(CHATS, shared, tmp_path)).examples()
    chats = [tokenizer_of(SMOL).apply_chat_template(row["messages"]).input_ids for row in without_labels(shared)]
    assert [example["input_ids"] for example in examples] == [ids[:-1] for ids in chats]  # but for a last line break
    messages = assistant_messages(shared / "data" / CHATS)
    assert answers_in(SMOL, examples) == [message["content"] + "<|im_end|>" for message in messages]


def test_every_preference_pair_is_whole_under_default_settings(shared, tmp_path):
    path, roles = shared / "data" / PAIRS, {"human": "user", "gpt": "assistant", "system": "system"}
    examples = encoded(job_for(SMOL, tmp_path, path, "dpo")).examples()
    for row, example in zip(json.loads(path.read_bytes()), examples, strict=True):
        expected = []
        for answer in (row["chosen"], row["rejected"]):
            chat = [{"role": roles[it["from"]], "content": it["value"]} for it in (*row["conversations"], answer)]
            expected.append(tokenizer_of(SMOL).apply_chat_template(chat, tokenize=False).removesuffix("\n"))
        assert tokenizer_of(SMOL).decode(example["input_ids"]) == "".join(expected)


def test_the_chat_log_keeps_its_emoji(tmp_path):
    job = Job.load(CHAT_LOG_JOB, {"output.path": tmp_path / "run", "data.eval": None})
    ids = [token for block in encoded(job).examples() for token in block["input_ids"]]
    text = Path(job.data.train.path).read_text(encoding="utf-8")
    assert "👩‍💻" in text and tokenizer_of(GPT2).decode(ids) == text.rstrip() + "<|endoftext|>"


def losses_before_and_after(job):
    summary = orchestrator.run(job, ray=False, quiet=True).summary
    losses = summary["eval_before"]["loss"], summary["eval"]["loss"]
    print("evaluation loss: {:.3f} -> {:.3f}".format(*losses))
    assert summary["status"] == "finished" and all(map(math.isfinite, losses))
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DATA_SETS if "validation" not in name and name != CHATS])
def test_training_lowers_the_loss_on_held_out_examples(shared, tmp_path, name):
    job = job_on(name, shared, tmp_path)
    if job.task.type == "sft":
        job = job.replace({"data.max_length": 384 if name == TOOL_CALLS else 192, "adapter": "lora"})
    held_out = 3 / orchestrator.check(job, quiet=True).examples
    train = {"steps": 4, "batch_size": 2, "learning_rate": 5e-4 if job.adapter else 5e-5, "precision": "fp32"}
    before, after = losses_before_and_after(job.replace({"data.eval": held_out, "train": train}))
    assert after < before


@pytest.mark.slow
def test_training_fits_open_ended_chats(shared, tmp_path):
    """An instruct model knows such chats already, so a few steps show only on the rows that were trained on."""
    job = job_on(CHATS, shared, tmp_path).replace({"data.train.limit": 4, "data.max_length": 192, "adapter": "lora"})
    train = {"epochs": 2, "batch_size": 2, "learning_rate": 5e-4, "precision": "fp32"}
    before, after = losses_before_and_after(job.replace({"data.eval": job.data.train, "train": train}))
    assert after < before


@pytest.mark.slow
def test_gpt2_learns_the_chat_log(tmp_path):
    before, after = losses_before_and_after(Job.load(CHAT_LOG_JOB, {"output.path": tmp_path / "run"}))
    assert after < 0.9 * before
