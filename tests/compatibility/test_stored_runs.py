"""Run folders that an earlier release wrote open, resume on their curve, and export. See tests/fixtures/README.md."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator import Job, Run
from orchestrator.cli.main import main
from orchestrator.spec.events import Stepped
from tests.support.command import curve
from tests.support.runs import copy_of_stored_runs

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"
FINISHED = ["chat-lora", "pairs-full", "classifier", "preferences", "early-stopping"]
STOPPED_AFTER = 3


@pytest.fixture
def stored(tmp_path):
    return copy_of_stored_runs(STORED, tmp_path / "stored")


def stored_summary(state, name):
    return json.loads((STORED / state / name / "summary.json").read_text())


def stored_curve(name):
    return curve(map(json.loads, (STORED / "finished" / name / "metrics.jsonl").read_text().splitlines()))


def weights_in(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def assert_same_predictions(run, name):
    expected = json.loads((STORED / "predictions.json").read_text())[name]
    length = {} if name == "classifier" else {"max_new_tokens": 8}
    table = orchestrator.predict(run, prompt=["abab", "dede"], quiet=True, **length)
    for column, values in expected.items():
        assert table[column].tolist() == pytest.approx(values, abs=1e-5)


def test_status_and_report_show_every_run(stored, capsys):
    folders = [*sorted(stored.glob("finished/*")), *sorted(stored.glob("stopped/*"))]
    assert len(folders) == 2 * len(FINISHED) + 1
    for folder in folders:
        assert main(["status", str(folder), "--json"]) == 0
        shown, written = json.loads(capsys.readouterr().out), stored_summary(folder.parent.name, folder.name)
        assert shown["status"] == folder.parent.name
        for key in ("total_steps", "eval_before", "eval", "evaluations", "best_step", "stopped_early"):
            assert shown[key] == written[key]
        assert written["plan"].items() <= shown["plan"].items()
    page = Path(orchestrator.write_report(*folders, to=stored / "all.html")).read_text()
    assert all(f"{folder.parent.name}/{folder.name}" in page for folder in folders)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_scores_predicts_and_exports_as_it_did(stored, name):
    run, last = Run(stored / "finished" / name), stored_summary("finished", name)["eval"]
    for checkpoint in (None, "last"):
        evaluation = orchestrator.evaluate(run, checkpoint=checkpoint, quiet=True)
        assert (evaluation["step"], evaluation.get("accuracy")) == (last["step"], last.get("accuracy"))
        assert evaluation["loss"] == pytest.approx(last["loss"], rel=1e-5)
    assert_same_predictions(run, name)
    exported = orchestrator.export(run, stored / "apart", checkpoint="last", quiet=True)
    torch.testing.assert_close(weights_in(exported), weights_in(STORED / "finished" / name / "model"))
    merged = orchestrator.export(run, stored / "merged", merge=True, quiet=True)
    assert weights_in(merged).keys() >= weights_in(STORED / "model").keys()


@pytest.mark.parametrize("name", FINISHED)
def test_the_job_of_a_finished_run_is_not_trained_again(stored, train, name):
    job = Job.load(stored / f"{name}.yaml", {"output.path": stored / "finished" / name})
    assert train(job, (events := []).append).status == "finished"
    assert not any(isinstance(event, Stepped) for event in events)


def test_eval_does_not_pass_other_rows_off_as_the_runs_own(stored):
    (stored / "pairs-eval.jsonl").write_text('{"question": "a", "answer": "b"}\n')
    with (stored / "tickets.csv").open("a") as tickets:
        tickets.write("abba,card\n")
    for name in ("pairs-full", "classifier"):
        with pytest.raises(orchestrator.JobError, match=r"Restore .*--data"):
            orchestrator.evaluate(stored / "finished" / name, quiet=True)


def resumed(train, job, name):
    run = train(job, (events := []).append)
    assert next(event.step for event in events if isinstance(event, Stepped)) == STOPPED_AFTER + 1
    assert curve(run.metrics) == pytest.approx(stored_curve(name), rel=1e-4)
    unbroken = stored_summary("finished", name)
    assert run.summary["eval_before"]["loss"] == pytest.approx(unbroken["eval_before"]["loss"], rel=1e-5)
    assert run.summary["model_step"] == unbroken["best_step"]
    losses = [[it["loss"] for it in summary["evaluations"]] for summary in (run.summary, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    return run


@pytest.mark.parametrize("name", FINISHED)
def test_the_users_job_resumes_a_stopped_run_on_its_curve(stored, train, name):
    run = resumed(train, Job.load(stored / f"{name}.yaml", {"output.path": stored / "stopped" / name}), name)
    exported = orchestrator.export(run, stored / "out", checkpoint="last", quiet=True)
    unbroken = weights_in(STORED / "finished" / name / "model")
    torch.testing.assert_close(weights_in(exported), unbroken, rtol=1e-3, atol=1e-4)


def test_the_stored_job_resumes_a_stopped_run_too(stored, train):
    resumed(train, Job.load(stored / "stopped/chat-lora/job.yaml"), "chat-lora")


def test_the_checkpoint_of_two_workers_resumes_on_one(stored, train):
    one_worker = {"output.path": stored / "stopped/two-workers", "resources": None, "plan": None}
    resumed(train, Job.load(stored / "two-workers.yaml", one_worker), "pairs-full")


def test_a_new_run_trains_on_from_a_stored_checkpoint(stored, train):
    job = Job.load(stored / "pairs-full.yaml", {"output.path": stored / "new"})
    run = train(job, from_run=f"{stored}/stopped/pairs-full@{STOPPED_AFTER}")
    assert curve(run.metrics) == pytest.approx(stored_curve("pairs-full"), rel=1e-4)
