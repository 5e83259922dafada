"""Whole runs on Ray with their folder in a bucket, under the roles that our cluster files grant."""

import pytest
import torch

import orchestrator
from orchestrator import Run
from orchestrator.cli.main import main
from tests.support import gcs, s3
from tests.support.command import Running, curve, kill
from tests.support.tiny import load_plain

pytestmark = pytest.mark.slow

RUN = "team/run"


@pytest.fixture(params=["gcs", "s3"])
def store(request):
    with gcs.GCS(gcs.granted_rights()) if request.param == "gcs" else s3.S3(s3.granted_rights(), "team/") as served:
        yield served


def test_a_run_is_killed_resumes_from_its_checkpoint_and_is_exported(store, tiny_job, train, tmp_path):
    keys = {"train.steps": 80, "train.learning_rate": 1e-3, "data.eval": None, "output.checkpoint_every": 10}
    job = tiny_job({**keys, "output.path": store.uri(RUN)})
    with Running(job, "resources.workers=2", "plan.zero=3") as running:
        running.wait_until(lambda: "Checkpoint of step" in running.screen)
        kill([running.process, *running.descendants()])
    run = Run(job.output.path)
    saved = run.checkpoints[-1]
    assert run.status == "dead"

    with Running(job) as running:
        summary = running.result()
    assert f"Reading the checkpoint of step {saved}" in running.screen
    assert (summary["status"], run.checkpoints) == ("finished", [70, 80])
    unbroken = train(tiny_job(keys))
    assert curve(run.metrics) == pytest.approx(curve(unbroken.metrics), rel=1e-4)

    assert main(["export", job.output.path, "--to", str(tmp_path / "out")]) == 0
    tokens = torch.arange(3, 40)[None]
    logits = [load_plain(folder)(tokens).logits for folder in (tmp_path / "out", unbroken.model_path)]
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)
    # All that is ever refused is the question whether the bucket exists.
    assert {key for _, key in store.counts().refused} <= {""}
    assert not [key for key in store.keys() if key.startswith(f"{RUN}/.")]  # noqa: SIM118 (it is no mapping)


def test_a_sweep_runs_in_a_bucket(store, tiny_job):
    job = tiny_job({"train.steps": 2, "output.path": store.uri(RUN)})
    sweep = orchestrator.sweep(job, {"train.learning_rate": [1e-3, 1e-2]}, quiet=True)
    assert sweep.status == "finished" and set(sweep.trials["status"]) == {"finished"}
    assert sweep.best.checkpoints == [2]
