"""`init`, `doctor`, `schema` and `completion`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import orchestrator
from orchestrator import DataError, Job, JobError
from orchestrator.cli.main import main
from orchestrator.spec.schema import job_schema
from orchestrator.spec.yaml_text import parse, read_mapping
from tests.support.tiny import write_rows

ROOT = Path(__file__).parents[2]
ROWS = {
    "sft": lambda n: {"Question": f"{n}?", "answer": f"{n}!"},
    "classification": lambda n: {"idx": n, "premise": f"p{n}", "hypothesis": "h", "category": "ab"[n % 2]},
    "multiple_choice": lambda n: {"question": f"{n}?", "options": ["x", "y"], "answer": "xy"[n % 2]},
    "dpo": lambda n: {"prompt": f"{n}?", "chosen": "yes", "rejected": "no"},
    "text": lambda n: {"text": f"line {n}"},
}


@pytest.mark.parametrize("task", ROWS)
def test_init_writes_a_job_that_runs(tiny_model, train, tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    data = write_rows(tmp_path / 'my: "rows" #1.jsonl', map(ROWS[task], range(40)))
    assert main(["init", str(tiny_model()), data.name]) == 0
    jsonschema.validate(read_mapping(Path("job.yaml")), job_schema())
    run = train(Job.load("job.yaml"))
    assert (run.status, run.job.task.type, run.summary["eval"] is None) == ("finished", task, task == "text")


def test_a_first_job_takes_a_number_of_steps_for_a_quick_try(tiny_model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", map(ROWS["sft"], range(4)))
    orchestrator.init(tiny_model(), data, to=tmp_path / "job.yaml")
    assert Job.load(tmp_path / "job.yaml", {"train.steps": 2}).train.steps == 2


@pytest.mark.parametrize(("title", "delimiter"), [("", ";"), ("", "\t"), ("Tickets\n\n", ",")])
def test_init_finds_the_header_of_a_table(tiny_model, tmp_path, title, delimiter):
    rows = [("text", "category"), ("lost card", "card"), ("charged twice", "fee")]
    (data := tmp_path / "rows.csv").write_text(title + "".join(delimiter.join(row) + "\n" for row in rows))
    job = orchestrator.init(tiny_model(), data, to=tmp_path / "job.yaml")
    assert (job.task.type, job.data.label) == ("classification", "category")


def test_init_writes_nothing_for_what_would_not_run_and_over_no_file(tiny_model, tmp_path):
    odd, good = (
        write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in (("odd", {"a": 1}), ("good", ROWS["sft"](1)))
    )
    with pytest.raises(DataError, match="has 'a', which does not tell"):
        orchestrator.init(tiny_model(), odd, to=tmp_path / "job.yaml")
    with pytest.raises(JobError, match="there is no folder"):
        orchestrator.init(tmp_path / "nowhere", good, to=tmp_path / "job.yaml")
    with pytest.raises(JobError, match="exists"):
        orchestrator.init(tiny_model(), good, to=odd)
    assert sorted(tmp_path.iterdir()) == [good, odd] and odd.read_text() == '{"a": 1}\n'


def test_the_schema_takes_every_job_file_and_refuses_mistakes(capsys):
    assert main(["schema"]) == 0
    validator = jsonschema.Draft202012Validator(schema := json.loads(capsys.readouterr().out))
    validator.check_schema(schema)
    for path in ROOT.glob("jobs/*.yaml"):
        validator.validate(read_mapping(path))
    short = "{task: sft, model: {path: m}, data: {train: [a.csv, {path: b.csv}]}, %s}"
    for good in ("adapter: lora", "resources: {workers: 2, device_memory: 16GiB}", "output: {trackers: wandb}"):
        validator.validate(parse(short % good, "job"))
    for bad in ("adapter: lara", "train: {stpes: 1}", "plan: {zero: 4}", "output: {trackers: [{type: wandb, x: 1}]}"):
        assert not validator.is_valid(parse(short % bad, "job")), bad


@pytest.mark.parametrize(
    ("words", "expected"), [("pre", "predict"), ("run --prof", "--profile"), ("run READ", "README.md")]
)
def test_bash_completes_commands_flags_and_files(capsys, words, expected):
    assert main(["completion", "bash"]) == 0
    typed = f"COMP_WORDS=(orchestrator {words}); COMP_CWORD={len(words.split())}"
    script = f'{capsys.readouterr().out}\n{typed}; _shtab_orchestrator; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split() == [expected]


@pytest.mark.slow
def test_doctor_exercises_libraries_and_outlives_one_that_crashes(tmp_path):
    """Both of these can be found, as a real broken build can."""
    (tmp_path / "mamba_ssm.py").write_text("import os; os.abort()")
    (tmp_path / "c++").write_text("#!/bin/sh\necho no headers >&2; exit 1")
    (tmp_path / "c++").chmod(0o755)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "CXX": str(tmp_path / "c++")}
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", "doctor", "--json"], env=env, capture_output=True, text=True
    )
    (findings,) = json.loads(done.stdout)["nodes"].values()
    states = {it["subject"]: it["state"] for it in findings}
    assert {states[name] for name in ("versions", "DeepSpeed", "bitsandbytes")} == {"ok"}, findings
    assert [name for name in states if states[name] == "broken"] == ["compiler", "mamba-ssm"] and done.returncode == 1
    assert all(words in done.stderr for words in ("no headers", "apt install g++", "it crashed", "pip install"))
