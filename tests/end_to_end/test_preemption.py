"""Machines that are warned of their end, on a real Ray."""

import os
import signal
import subprocess
import sys

import pytest

from orchestrator import Run
from tests.support.cluster import local_cluster
from tests.support.command import Running, curve, kill
from tests.support.metadata import metadata_service

pytestmark = pytest.mark.slow

LONG = {"train.steps": 100_000, "train.schedule": "constant", "train.learning_rate": 1e-4, "data.eval": None}


def test_a_warned_loss_of_a_machine_costs_no_step(tiny_job, train):
    """No periodic checkpoint is due, so only the warning can save the steps."""
    job = tiny_job({**LONG, "plan.zero": 2, "resources.workers": {"min": 1, "max": 2}})
    with local_cluster() as nodes, metadata_service() as cloud:
        options = ["--address", nodes.address, "--node-id", nodes.order("add"), "--metadata", cloud.url]
        command = [sys.executable, "-m", "orchestrator.runtime.cluster.spot", "aws", *options]
        with (
            subprocess.Popen(command, env=nodes.env) as watch,
            Running(job, "--address", nodes.address, env=nodes.env) as running,
        ):
            try:
                running.wait_for_step(3)
                assert not running.folder.checkpoints.steps()
                cloud.warns, warned_at = True, running.step()
                running.wait_until(running.folder.checkpoints.steps, timeout=120)  # the time that AWS gives
            finally:
                kill([watch])
            nodes.order("remove")
            (saved,) = running.folder.checkpoints.steps()
            running.wait_for_step(saved + 3)
            running.process.terminate()
            running.result(exit_status=1)
    run = Run(job.output.path)
    (recovery,) = run.summary["recoveries"]
    assert (recovery["cause"], recovery["steps_lost"]) == ("a machine was warned of its end", 0)
    assert (recovery["old_plan"]["workers"], recovery["new_plan"]["workers"]) == (2, 1)
    assert warned_at <= saved == recovery["step"]
    unbroken = train(tiny_job({**LONG, "train.steps": saved + 3}))
    assert curve(run.metrics[: saved + 3]) == pytest.approx(curve(unbroken.metrics), rel=1e-4)


def test_sigterm_to_every_process_of_a_private_ray_costs_no_step(tiny_job):
    """So do systemd, Slurm and `timeout`, which also signals the driver twice."""
    job = tiny_job(LONG)
    with Running(job) as running:
        running.wait_for_step(3)
        for process in [running.process, *running.descendants()]:
            process.terminate()
        os.killpg(running.process.pid, signal.SIGTERM)
        assert running.result(exit_status=1)["error"]["kind"] == "stopped"
        assert not running.descendants()
    assert Run(job.output.path).checkpoints == [running.step()]
