"""Machines that are warned of their end, on a real Ray."""

import os
import signal

import pytest

from orchestrator import Run
from tests.support.command import Running, curve
from tests.support.spot import lose_a_machine_with_warning

pytestmark = pytest.mark.slow

LONG = {"train.steps": 100_000, "train.schedule": "constant", "train.learning_rate": 1e-4, "data.eval": None}


def test_a_warned_loss_of_a_machine_costs_no_step(tiny_job, train):
    """No periodic checkpoint is due, so only the warning can save the steps."""
    job = tiny_job({**LONG, "plan.zero": 2, "resources.workers": {"min": 1, "max": 2}})
    lose_a_machine_with_warning(job)
    run = Run(job.output.path)
    (recovery,) = run.summary["recoveries"]
    assert (recovery["cause"], recovery["steps_lost"]) == ("a machine was warned of its end", 0)
    assert (recovery["old_plan"]["workers"], recovery["new_plan"]["workers"]) == (2, 1)
    saved = recovery["step"]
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
