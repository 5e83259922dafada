import subprocess
import sys
from functools import partial

import pytest

from orchestrator import DataError, JobError
from orchestrator.cluster.ray.encode_tasks import in_ray_tasks
from orchestrator.data import encoding
from orchestrator.data.layouts.supervised import exchange
from orchestrator.spec.events import Phase, ignore
from orchestrator.tasks.encoders import tokenizer_for
from orchestrator.tasks.prepare import preflight
from tests.data.helpers import FLAN, GPT2, PAIRS, SMOL, encoded, job_for, numbered, written

CHATS = [{"messages": exchange("a", "b")}]


@pytest.mark.parametrize(
    ("content", "task", "data", "error", "message"),
    [
        (None, "sft", {}, DataError, "no file or folder"),
        ("\n", "sft", {}, DataError, "has no rows"),
        (PAIRS, "sft", {"prompt": "{question}"}, DataError, "line 1: there is no column 'question'"),
        (PAIRS, "sft", {"prompt": "{prompt"}, JobError, "does not name a column"),
        (PAIRS, "sft", {"eval": "missing.jsonl"}, DataError, "no file or folder"),
        (PAIRS, "sft", {"chat_template": "chatlm"}, JobError, "one of model, chatml, plain"),
        (PAIRS, "sft", {"text": "{prompt}"}, JobError, "data.text does not apply to the sft task"),
        (PAIRS, "text", {"overlong": "drop"}, JobError, "data.overlong does not apply to the text task"),
    ],
)
def test_preflight_needs_no_model(tmp_path, content, task, data, error, message):
    path = written(tmp_path / "a.jsonl", content) if content else tmp_path / "a.jsonl"
    with pytest.raises(error, match=message):
        preflight(job_for("no/model", tmp_path, path, task, **data))


def test_preflight_imports_nothing_slow(tmp_path):
    written(tmp_path / "job.yaml", "task: sft\nmodel: {path: a/b}\ndata: {train: a.jsonl}")
    written(tmp_path / "a.jsonl", PAIRS)
    code = f"""
import sys
from orchestrator import Job
job = Job.load({str(tmp_path / "job.yaml")!r})
from orchestrator.tasks.prepare import preflight
preflight(job)
print(sorted(sys.modules.keys() & {{"torch", "transformers", "ray", "datasets", "pandas"}}))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_evaluation_sets_are_kept_apart_by_name(tiny_model, tmp_path):
    math, code = (written(tmp_path / f"{name}.jsonl", numbered(len(name))) for name in ("maths", "code"))
    job = job_for(tiny_model(), tmp_path, PAIRS, eval=[math, {"path": code, "name": "python"}])
    result = encoded(job)
    assert {name: len(result.examples(name)) for name in result.data.evals} == {"maths": 5, "python": 4}
    assert list(encoded(job.replace({"data.eval": math})).data.evals) == ["eval"]
    with pytest.raises(JobError, match="two sets called 'maths'"):
        encoded(job.replace({"data.eval": [math, math]}))


def test_rows_that_are_probably_mistakes_are_named(tiny_model, tmp_path):
    rows = [*numbered(1), {"prompt": "", "completion": "a"}]
    job = job_for(tiny_model(), tmp_path, rows)
    notices = encoded(job.replace({"data.prompt": r"Q: {prompt}\n"})).notices
    assert "nothing in the columns of the prompt (data.train (list), row 2)" in notices
    assert "a backslash and an n" in notices


def test_progress_rises_to_its_total(tiny_model, tmp_path):
    events = encoded(job_for(tiny_model(), tmp_path, numbered(3000))).events
    assert [event.done for event in events if isinstance(event, Phase) and event.total] == [0, 33, 66, 99, 100]


def test_rows_that_truncation_leaves_nothing_to_learn_are_reported_and_refused_when_they_are_most(tiny_model, tmp_path):
    long = [{"prompt": "x" * 20, "completion": "y"}]
    job = job_for(tiny_model(), tmp_path, numbered(2) + long * 2, max_length=10)
    assert "2 of 4 rows dropped, as data.max_length ends before the first trained token" in encoded(job).notices
    with pytest.raises(DataError, match=r"most rows give no example\. 3 of 5 rows.*row 3, 4, 5.*22 tokens"):
        encoded(job.replace({"data.train": numbered(2) + long * 3}))
    with pytest.raises(DataError, match=r"data\.eval \(list\): no row gives an example"):
        encoded(job.replace({"data.eval": long, "data.overlong": "drop"}))


@pytest.mark.parametrize(
    ("task", "rows", "overrides", "error", "message"),
    [
        ("text", [{"text": "a"}], {"model.path": FLAN}, JobError, "encoder-decoder"),
        ("text", [{"text": "a"}], {"data.max_length": 1025}, JobError, "only 1,024 positions"),
        ("sft", [{"prompt": "a" * 1100, "completion": "b"}], {"data.max_length": 2000}, DataError, "row 1: .*1,024"),
        ("sft", PAIRS, {"model.tokenizer": GPT2}, JobError, "embeddings for only 259 tokens"),
        ("sft", PAIRS, {"data.chat_template": "model"}, JobError, "has none"),
        ("sft", CHATS, {"data.tools": "functions", "data.chat_template": "plain"}, DataError, "no row has the column"),
    ],
)
def test_what_the_model_cannot_take_is_refused(tiny_model, tmp_path, task, rows, overrides, error, message):
    with pytest.raises(error, match=message):
        encoded(job_for(tiny_model("gpt2"), tmp_path, rows, task).replace(overrides))


def test_rotary_positions_are_a_soft_limit(tiny_model, tmp_path):
    job = job_for(tiny_model(), tmp_path, PAIRS).replace({"model.config": {"max_position_embeddings": 8}})
    assert "the model was made for 8" in encoded(job).notices


def test_an_end_of_turn_token_that_an_adapter_cannot_learn_is_warned_of(tmp_path):
    instruct = job_for(SMOL, tmp_path, CHATS).replace({"adapter": "lora"})
    base = instruct.replace({"model.config": {"eos_token_id": 0}})  # as in SmolLM2-135M, which ends with <|endoftext|>
    assert "'<|im_end|>', which is not an end token" in encoded(base).notices
    assert encoded(instruct).notices == encoded(base.replace({"adapter": None})).notices == ""


def test_a_template_without_a_stop_token_gets_the_end_token_after_each_answer(tiny_model, tmp_path):
    result = encoded(job_for(tiny_model(), tmp_path, CHATS, chat_template="chatml"))
    assert "the end token is trained after each answer" in result.notices
    assert [(example["input_ids"][-1], example["trained"][-1]) for example in result.examples()] == [(0, True)]


def test_the_chat_template_is_saved_with_the_tokenizer_and_gives_the_trained_ids(tiny_model, tmp_path):
    job = job_for(tiny_model(), tmp_path, CHATS, chat_template="plain")
    tokenizer_for(job).save_pretrained(tmp_path / "saved")
    reloaded = tokenizer_for(job.replace({"model.tokenizer": tmp_path / "saved", "data.chat_template": None}))
    (example,) = encoded(job).examples()
    prompt = reloaded.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True).input_ids
    assert example["input_ids"][: example["trained"].index(True)] == prompt


@pytest.mark.slow
def test_ray_tasks_give_the_same_examples_and_the_same_errors(tiny_model, tmp_path, monkeypatch):
    from orchestrator.cluster.ray import encode_tasks
    from orchestrator.cluster.ray.connect import connected

    monkeypatch.setattr(encoding, "CHUNK_ROWS", 5)
    rows = [{"messages": exchange(*row.values())} for row in numbered(400)]
    chats = job_for(tiny_model(), tmp_path, rows, chat_template="plain", max_length=27)
    texts = job_for(tiny_model(), tmp_path, numbered(400), "text", text="{prompt}", max_length=16)
    expected = [encoded(job.replace({"output.cache": tmp_path / "local"})) for job in (chats, texts)]
    with connected():
        assert encoded(
            chats.replace({"data.train.limit": 20}), chunk_map=partial(in_ray_tasks, emit=ignore)
        ).was_encoded
        monkeypatch.delattr(encode_tasks, "in_this_process")
        for job, local in zip((chats, texts), expected, strict=True):
            remote = encoded(job, chunk_map=partial(in_ray_tasks, emit=ignore))
            assert (remote.data.train.digest, remote.notices) == (local.data.train.digest, local.notices)
        with pytest.raises(DataError, match=r"^data\.train \(list\), row 401: the column 'messages' holds 5"):
            encoded(
                chats.replace({"data.train": [*rows, {"messages": 5}]}), chunk_map=partial(in_ray_tasks, emit=ignore)
            )
