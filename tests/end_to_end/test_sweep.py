"""Sweeps of real runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import Run, Sweep
from orchestrator.cli.main import main
from tests.support.cluster import local_cluster
from tests.support.command import Running, curve, job_file, kill

RATE = "train.learning_rate"


def in_a_users_ray(job, *calls):
    command = [sys.executable, "-m", "tests.support.notebook", job_file(job), *map(json.dumps, calls)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_a_sweep_in_the_users_ray_outlives_a_failed_trial_and_leaves_nothing(tiny_job, train):
    """The user's own actor holds a CPU meanwhile."""
    job, space = tiny_job({"adapter": "lora"}), {"resources.device_memory": ["1MiB", "1GiB"]}
    swept, other = in_a_users_ray(job, {"space": space, "cpus_held": 1}, {"space": space, "options": {"seed": 1}})
    failed, finished = swept["trials"]
    assert (failed["status"], finished["status"]) == ("failed", "finished") and "does not fit" in failed["error"]
    assert swept["left_behind"] == []
    assert "It differs in seed" in other["error"]
    sweep = Sweep(job.output.path)
    assert finished["eval.loss"] == pytest.approx(sweep.best.summary["eval"]["loss"])
    assert curve(train(sweep.best_job).metrics) == pytest.approx(curve(sweep.best.metrics), rel=1e-4)


@pytest.mark.slow
def test_what_cannot_be_hosted_or_only_fails_is_an_error_with_the_cause(tiny_job):
    space = {"train.seed": [1]}
    busy, misnamed, failing = in_a_users_ray(
        tiny_job({"adapter": "lora"}),
        {"space": space, "cpus_held": len(os.sched_getaffinity(0))},
        {"space": space, "options": {"metric": "eval.sets.evl"}},
        {"space": {"resources.device_memory": ["1MiB", "2MiB"]}},
    )
    assert busy["exit_status"] == 3 and "needs 1 free CPU" in busy["error"]
    assert "Did you mean 'eval.sets.eval'" in misnamed["error"]
    assert "none of the 2 trials" in failing["error"] and "does not fit" in failing["error"]
    assert failing["left_behind"] == []


@pytest.mark.slow
def test_asha_stops_trials_and_a_killed_sweep_resumes_without_repeating(tiny_job, train):
    changes = {"train.steps": 400, "output.eval_every": 100, "output.checkpoint_every": 20}
    job = tiny_job(changes | {"data.eval": tiny_job().data.train})
    space = {RATE: [1e-3, 1e-6, 3e-3, 1e-5, 1e-7]}
    folder = Path(job.output.path)
    with Running(job, "--space", json.dumps(space), "--scheduler", "asha", verb="sweep") as running:
        running.wait_until(lambda: any(folder.glob("trial-003/checkpoints/*/checkpoint.json")))
        kill([running.process, *running.descendants()])
    assert list(Sweep(folder).trials["status"]) == ["finished", "pruned", "unfinished"]
    settled = {path: path.stat().st_mtime_ns for path in folder.glob("trial-00[12]/**/*")}

    (swept,) = in_a_users_ray(job, {"space": space, "options": {"scheduler": "asha"}})
    assert [trial["status"] for trial in swept["trials"]] == ["finished", "pruned", "finished", "pruned", "pruned"]
    assert settled == {path: path.stat().st_mtime_ns for path in folder.glob("trial-00[12]/**/*")}
    assert swept["left_behind"] == []
    pruned = [Run(trial["path"]) for trial in swept["trials"] if trial["status"] == "pruned"]
    assert all(run.status == "stopped" and run.summary["steps"] < 400 for run in pruned)
    best = Run(swept["best"])
    assert best.path.endswith("trial-003") and len(best.summary["recoveries"]) == 1
    assert curve(best.metrics) == pytest.approx(curve(train(Sweep(folder).best_job).metrics), rel=1e-4)


@pytest.mark.slow
def test_trials_run_side_by_side_on_a_cluster_and_stop_on_request(tiny_job, capsys):
    job, space = tiny_job({"train.steps": 100_000}), {RATE: {"loguniform": [1e-4, 1e-3]}}
    folder, options = Path(job.output.path), ("--space", json.dumps(space), "--search", "optuna", "--trials", "3")
    with local_cluster() as nodes:
        nodes.order("add")
        on_cluster = {"verb": "sweep", "env": nodes.env | {"RAY_ADDRESS": nodes.address}}
        with Running(job, *options, "resources.workers=3", **on_cluster) as running:
            assert "has room for 2" in running.result(exit_status=3)["error"]["message"]
        with Running(job, *options, **on_cluster) as running:
            running.wait_until(lambda: sum(bool(it.stat().st_size) for it in folder.glob("*/metrics.jsonl")) == 2)
            assert main(["stop", str(folder), "--json"]) == 0
            assert running.result(exit_status=1)["error"]["kind"] == "stopped"
    summary = json.loads(capsys.readouterr().out)
    assert (summary["status"], [trial["status"] for trial in summary["trials"]]) == ("stopped", ["unfinished"] * 2)
    assert all(run.status == "stopped" and run.checkpoints for run in map(Run, folder.glob("trial-*")))
