import io
import json
import shutil
import sys

import pytest

import orchestrator
from orchestrator.cli.main import main
from tests.data.helpers import FLAN, job_for, numbered, written

ROWS = [
    *numbered(3),
    {"prompt": "q0=", "completion": "a0"},
    {"prompt": "q=", "completion": "a" * 30},
    {"prompt": "q" * 70, "completion": "a"},
]


@pytest.fixture
def check(tiny_model, tmp_path, capsys, monkeypatch):
    """Runs the command on a model without weights, and gives its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    written(tmp_path / "job.yaml", "task: sft\nmodel: {path: model}\ndata: {train: train.jsonl, max_length: 20}\n")
    capsys.readouterr()

    def run(rows, *arguments):
        written(tmp_path / "train.jsonl", rows)
        return main(["check", "job.yaml", *arguments]), capsys.readouterr()

    return run


def test_json_has_the_counts(check, tmp_path):
    written(tmp_path / "test.jsonl", [*numbered(2, "new"), ROWS[1]])
    status, printed = check(ROWS, "data.eval=test.jsonl", "--json")
    found = json.loads(printed.out)
    expected = {"rows": 6, "examples": 5, "tokens": 44, "trained_tokens": 30, "truncated": 1, "dropped": 1}
    assert status == 0 and {key: found[key] for key in expected} == expected
    assert (found["labels"], found["duplicates"], found["evals"]["eval"]["also_in_training"]) == (None, 1, 1)
    bars = [tuple(bar.values()) for bar in found["histogram"] if bar["examples"]]
    assert bars == [(5, 6, 4), (21, 40, 1), (41, 72, 1)]
    notices = "\n".join(notice["message"] for notice in found["notices"])
    assert "train.jsonl, line 4)" in notices and "test.jsonl, line 3)" in notices
    assert not (tmp_path / "runs" / "job").exists()


def test_trained_tokens_are_marked_and_the_data_stays_text(check):
    _, printed = check([{"prompt": "[bold]:smile:\x1b[2J", "completion": "猫\r😀"}], "data.max_length=99")
    assert "train.jsonl, line 1\n[bold]:smile:\\x1b[2J⟦猫\\r😀<|end|>⟧" in printed.out
    assert "\x1b" not in printed.out + printed.err


def test_a_terminal_that_knows_only_ascii_gets_a_report(check, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    rows = [{"prompt": "a", "completion": "😀"}]
    assert check(rows, "data.eval.path=train.jsonl", "data.eval.name=猫")[0] == 0
    assert b"a[[?<|end|>]]" in sys.stdout.buffer.getvalue()


def test_bad_data_gets_status_2_and_one_message(check):
    status, printed = check([*numbered(30), {"prompt": "a"}], "--json")
    assert (status, json.loads(printed.out)["error"]["kind"]) == (2, "bad_data")
    assert "train.jsonl, line 31: " in printed.err and "Traceback" not in printed.err


def test_a_fraction_leaves_no_duplicate_on_both_sides(tiny_model, tmp_path):
    findings = orchestrator.check(job_for(tiny_model(), tmp_path, numbered(10) * 2, eval=0.2), quiet=True)
    assert (findings.examples, findings.duplicates, findings.evals["eval"].also_in_training) == (16, 10, 0)


def test_documents_are_compared_wherever_they_lie_in_their_blocks(tiny_model, tmp_path):
    train, test = ([{"text": text} for text in texts] for texts in (["abc", "defgh", "abc"], ["x", "defgh"]))
    findings = orchestrator.check(job_for(tiny_model(), tmp_path, train, "text", eval=test, max_length=5), quiet=True)
    assert (findings.duplicates, findings.evals["eval"].also_in_training) == (1, 1)


def test_the_rate_of_unknown_tokens(tmp_path):
    findings = orchestrator.check(job_for(FLAN, tmp_path, [{"prompt": "cat", "completion": "猫"}]), quiet=True)
    assert [segment.text for segment in findings.shown_examples[0].segments] == ["cat</s>", "<unk></s>"]
    assert findings.unknown_token_rate == 1 / findings.tokens
    assert any("unknown token" in notice.message for notice in findings.notices)
