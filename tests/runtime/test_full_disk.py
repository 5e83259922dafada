"""No step is lost to a full disk, and no piece of a file stays behind."""

import signal
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

import orchestrator
from orchestrator import JobError, Run, StoppedError
from orchestrator.spec.events import Notice, Stepped, StopFailed
from orchestrator.storage import retry
from tests.support.command import curve
from tests.support.runs import signal_at, steps_in

STEPS = 400


@pytest.fixture
def disk(small_disk, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.01,))
    return small_disk


@pytest.fixture
def job(tiny_job, disk, tmp_path):
    return tiny_job({"train.steps": STEPS, "output.path": disk / "run", "output.cache": tmp_path / "cache"})


def fill(disk, leaving=0):
    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(2**24))
    with (disk / "ballast").open("r+b") as ballast:
        ballast.truncate((disk / "ballast").stat().st_size - leaving)


def test_a_run_that_could_not_be_saved_is_refused_before_it_trains(job, disk, train):
    fill(disk, leaving=300_000)  # the model has 24,288 weights, so it and a checkpoint take 388,608 bytes
    with pytest.raises(JobError, match=r"output.path: .* free, and a checkpoint takes .*Free some space"):
        train(job, (events := []).append)
    assert not steps_in(events) and not Path(job.output.path).exists()


def test_room_for_only_some_checkpoints_gets_a_warning(job, disk, train):
    fill(disk, leaving=600_000)
    assert train(job.replace({"train.steps": 2}), (events := []).append).status == "finished"
    assert any("lower output.keep" in event.message for event in events if isinstance(event, Notice))


def test_a_stop_that_cannot_save_trains_on_until_it_can(job, disk, train):
    def interfere(event):
        events.append(event)
        if isinstance(event, Stepped) and event.step == 2:
            fill(disk)
            signal.raise_signal(signal.SIGINT)
        if isinstance(event, Stepped) and event.step == 5:
            (disk / "ballast").unlink()

    events = []
    with pytest.raises(StoppedError, match="resumes from the checkpoint of step"):
        train(job, interfere)
    assert any("training goes on" in event.message for event in events if isinstance(event, Notice))
    run, last = Run(job.output.path), steps_in(events)[-1]
    assert run.checkpoints == [last] and 5 <= last < STEPS
    assert curve(run.metrics)[::5] == list(range(1, last + 1))


def test_a_second_signal_gives_up_if_there_is_still_no_room(job, disk, train):
    def interfere(event):
        if isinstance(event, Stepped) and event.step == 2:
            fill(disk)
            signal.raise_signal(signal.SIGINT)
        if isinstance(event, StopFailed):
            failures.append(event)
        if isinstance(event, Stepped) and failures and event.step == failures[0].step + 1:
            signal.raise_signal(signal.SIGINT)

    failures = []
    with pytest.raises(StoppedError):
        train(job, interfere)
    assert len(failures) == 2 and failures[1].step < STEPS


def test_a_run_that_ends_on_a_full_disk_waits_for_room(job, disk, train):
    def interfere(event):
        if isinstance(event, Stepped) and event.step == 2:
            fill(disk)
        if isinstance(event, Notice) and "has no room for the model" in event.message:
            (disk / "ballast").unlink()

    run = train(job.replace({"train.steps": 4}), interfere)
    assert (run.status, run.checkpoints, len(run.metrics)) == ("finished", [], 4)
    assert orchestrator.evaluate(run, quiet=True)["loss"] == pytest.approx(run.summary["eval"]["loss"])


def leave_a_partial_file(folder):
    folder.mkdir(exist_ok=True)
    (folder / f".model.safetensors.{uuid.uuid4().hex}.partial").write_bytes(b"half")


def test_what_a_kill_left_half_written_is_removed(tiny_job, train, tmp_path):
    job = tiny_job()
    with pytest.raises(StoppedError):
        train(job, signal_at(2))
    folder = Path(job.output.path)
    for place in (folder, folder / "model", tmp_path / "out"):
        leave_a_partial_file(place)
    (folder / ".mine.partial").touch()
    exported = orchestrator.export(train(job), tmp_path / "out", quiet=True)
    assert [*folder.rglob("*.partial"), *Path(exported).glob("*.partial")] == [folder / ".mine.partial"]
