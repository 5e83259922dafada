"""Disks that fill up, and object storage that is away for a moment."""

import threading
from contextlib import suppress

import pytest

from orchestrator import Run, RunError, StoppedError
from orchestrator.spec.events import Checkpointed, Notice, Stepped
from orchestrator.storage import retry
from tests.support.command import curve
from tests.support.runs import LONGER, signal_at, steps_in
from tests.support.s3 import S3


def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(
    tiny_job, train, small_disk, tmp_path, monkeypatch
):
    monkeypatch.setattr(retry, "PAUSES", (0.01,))
    job = tiny_job({**LONGER, "output.path": str(small_disk / "run"), "output.cache": str(tmp_path / "cache")})
    events, ballast = [], small_disk / "ballast"

    def fill_the_disk(event):
        events.append(event)
        if isinstance(event, Checkpointed) and event.step == 2:
            with suppress(OSError):
                ballast.write_bytes(bytes(2**24))

    with pytest.raises(RunError, match=r"No space left on device.*run the same command again"):
        train(job, fill_the_disk)
    assert any("No space left" in event.message for event in events if isinstance(event, Notice))
    assert steps_in(events)[-1] == 9
    saved = Run(job.output.path).checkpoints
    assert 2 in saved and 9 not in saved
    ballast.unlink()
    run = train(job, (events := []).append)
    assert steps_in(events)[0] == saved[-1] + 1
    assert curve(run.metrics) == curve(train(tiny_job(LONGER)).metrics)


def test_a_run_on_s3_outlasts_an_outage_and_resumes(tiny_job, train):
    with S3() as s3:
        job = tiny_job({**LONGER, "output.path": s3.uri("runs/one")})
        back, stop = threading.Timer(3, s3.start), signal_at(7)

        def go_away(event):
            if isinstance(event, Stepped) and event.step == 3:
                s3.stop()
                back.start()
            stop(event)

        with pytest.raises(StoppedError, match="checkpoint of step 7"):
            train(job, go_away)
        back.join()
        assert Run(job.output.path).status == "stopped"
        run = train(job, (events := []).append)
        assert steps_in(events) == [8, 9]
        assert (run.status, run.checkpoints) == ("finished", [8, 9])
        assert curve(run.metrics) == curve(train(tiny_job(LONGER)).metrics)
        assert {"runs/one/model/model.safetensors", "runs/one/model/tokenizer.json"} <= s3.keys()
