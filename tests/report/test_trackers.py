"""Each tracker against its real local store."""

import json
import sys
import threading
from pathlib import Path

import pytest

import orchestrator
from orchestrator import JobError, StoppedError
from orchestrator.report.trackers import feed, libraries
from tests.support.runs import OVERFITTING, UNLIKE


@pytest.fixture(scope="module")
def tracked(tiny_job, tmp_path_factory):
    """A run that was stopped, and then finished."""
    folder = tmp_path_factory.mktemp("stores")
    mlflow = {"type": "mlflow", "tracking_uri": f"sqlite:///{folder}/mlflow.db", "tags": {"team": "a"}}
    job = tiny_job({"output.trackers": ["tensorboard", mlflow, {"type": "wandb", "mode": "offline", "group": "g"}]})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(folder))
        patch.setattr(feed, "SECONDS_TO_FINISH", 300)  # the machine may be busy
        with pytest.MonkeyPatch.context() as stopping, pytest.raises(StoppedError):
            stopping.setattr("orchestrator.cluster.stopping.Stopper.poll", lambda self: self.unsaved_work)
            orchestrator.run(job, ray=False, quiet=True)
        yield orchestrator.run(job, ray=False, quiet=True)
        sys.modules["wandb"].teardown()


def assert_has_the_losses(run, logged):
    assert [step for step, _ in logged] == [1, 2, 3, 4]
    assert [loss for _, loss in logged] == pytest.approx([line["loss"] for line in run.metrics])


def test_tensorboard_has_each_step_once(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{tracked.path}/tensorboard").Reload()
    assert_has_the_losses(tracked, [(it.step, it.value) for it in events.Scalars("train/loss")])
    assert [it.step for it in events.Scalars("eval/loss")] == [0, 4]


def test_the_best_scores_and_those_without_overlap_are_sent(tiny_job, tiny_rows):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = {"data.eval": [*UNLIKE * 3, tiny_rows["train"][0]], "train.early_stopping": 2}
    run = orchestrator.run(tiny_job({**OVERFITTING, **keys, "output.trackers": "tensorboard"}), ray=False, quiet=True)
    events, summary = EventAccumulator(f"{run.path}/tensorboard").Reload(), run.summary
    (best,) = events.Scalars("best/loss")
    assert (best.step, best.value) == (summary["steps"], pytest.approx(summary["eval"]["loss"]))
    apart = {it.step: it.value for it in events.Scalars("eval_without_overlap/loss")}
    assert apart[summary["model_step"]] == pytest.approx(summary["eval"]["overlap"]["scores_without"]["loss"])


def test_mlflow_has_one_finished_run_with_the_jobs_keys(tracked):
    from mlflow import MlflowClient

    client = MlflowClient(tracked.job.output.trackers[1].tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("orchestrator").experiment_id])
    assert (run.info.status, run.data.tags["team"], run.data.params["train.batch_size"]) == ("FINISHED", "a", "5")
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert_has_the_losses(tracked, sorted((it.step, it.value) for it in history))


def test_weights_and_biases_has_both_starts_under_one_id(tracked):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(Path(tracked.path).glob("wandb/offline-run-*/*.wandb"))
    records = [Record.FromString(data) for file in files for data in leveldb_records(file.read_bytes())]
    assert len({(it.run.run_id, it.run.run_group) for it in records if it.HasField("run")}) == 1
    rows = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in it.history.item}
        for it in records
    ]
    assert_has_the_losses(tracked, [(row["_step"], row["train/loss"]) for row in rows if "train/loss" in row])


def leveldb_records(content, block=2**15):
    """After the file's own header, each piece has a checksum, its length and whether it ends a record."""
    place, record = 7, b""
    while place < len(content):
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        place += -place % block if -place % block < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


@pytest.mark.parametrize(
    ("method", "words"), [("__init__", "is left out"), ("log", "failed"), ("finish", "not answered")]
)
def test_a_tracker_that_fails_or_hangs_costs_one_warning(tiny_job, monkeypatch, capsys, method, words):
    def misbehave(_self, *arguments):
        if method == "finish":
            release.wait()
        elif arguments[0]:
            raise ConnectionError("refused")

    release = threading.Event()
    monkeypatch.setattr(libraries.TensorBoard, method, misbehave)
    monkeypatch.setattr(feed, "SECONDS_TO_FINISH", 1 if method == "finish" else 60)
    run = orchestrator.run(tiny_job({"output.trackers": "tensorboard"}), ray=False)
    release.set()
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "The tracker" in line)
    assert run.status == "finished" and words in warning


@pytest.mark.parametrize(
    ("tracker", "words"),
    [
        ("tensorbord", "should be 'tensorboard'"),
        ({"type": "mlflow", "project": "a"}, "mlflow has no project"),
        ({"type": "mlflow", "tracking_uri": "postgresql://me:secret@host/db"}, "holds a password"),
        ({"type": "wandb", "tags": {"a": "b"}}, "a list for wandb"),
        ("mlflow", r"pip install 'finetune-orchestrator\[mlflow\]'"),
    ],
)
def test_a_bad_tracker_is_refused_before_the_start(tiny_job, monkeypatch, tracker, words):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(JobError, match=words) as refusal:
        orchestrator.run(tiny_job({"output.trackers": [tracker]}), ray=False)
    assert "secret" not in str(refusal.value)
