import json
import subprocess
import sys

import pytest

from tests.support.cluster import local_cluster
from tests.support.command import Running, curve


@pytest.mark.slow
def test_a_run_shrinks_with_a_lost_node_and_grows_when_it_returns(tiny_job, train):
    changes = {"train.steps": 24, "train.learning_rate": 1e-3, "data.eval": None}
    job = tiny_job({**changes, "plan.zero": 3, "resources.workers": {"min": 2, "max": 3}, "output.checkpoint_every": 2})
    with local_cluster() as nodes:
        with Running(job, "--address", nodes.address, env=nodes.env) as running:
            assert "has room for 1" in running.result(exit_status=3)["error"]["message"]
        nodes.order("add")
        nodes.order("add")
        with Running(job, env=nodes.env | {"RAY_ADDRESS": nodes.address}) as running:
            running.wait_for_step(3)
            nodes.order("remove")
            running.wait_until(lambda: running.screen.count("Starting the workers") == 2)
            nodes.order("add")
            summary = running.result()
    sizes = [(each["old_plan"]["workers"], each["new_plan"]["workers"]) for each in summary["recoveries"]]
    assert sizes == [(3, 2), (2, 3)]
    assert summary["recoveries"][1]["steps_lost"] == 0
    assert curve(running.folder.metrics()) == pytest.approx(curve(train(tiny_job(changes)).metrics), rel=1e-4)


@pytest.mark.slow
def test_doctor_examines_every_node():
    with local_cluster() as nodes:
        nodes.order("add")
        command = [sys.executable, "-m", "orchestrator", "doctor", "--json", "--address", nodes.address]
        found = json.loads(subprocess.run(command, env=nodes.env, capture_output=True, check=True).stdout)["nodes"]
    assert sorted(found) == ["127.0.0.1", "127.0.0.2"]
    assert all({it["subject"]: it["state"] for it in findings}["DeepSpeed"] == "ok" for findings in found.values())
