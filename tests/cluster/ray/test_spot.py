import subprocess
import sys
import threading
import time

import pytest

from orchestrator.cluster.ray import spot
from tests.support.cluster import local_cluster
from tests.support.command import is_gone
from tests.support.spot import metadata_service


@pytest.mark.parametrize("cloud", spot.CLOUDS)
def test_the_watch_ends_with_this_machines_warning_and_not_before(cloud, monkeypatch):
    monkeypatch.setattr(spot, "_SECONDS_BETWEEN_LOOKS", 0.01)
    with metadata_service() as service:
        watch = threading.Thread(target=spot.wait_for_warning, args=(spot.CLOUDS[cloud], service.url), daemon=True)
        watch.start()
        while service.requests < 6 and watch.is_alive():
            time.sleep(0.01)
        assert watch.is_alive()
        service.warns = True
        watch.join(30)
        assert not watch.is_alive()


@pytest.mark.slow
def test_the_command_of_the_cluster_files_drains_the_node_that_it_runs_on():
    """A node that is drained ends itself as soon as it is idle."""
    with local_cluster() as nodes, metadata_service() as service:
        (raylet,) = nodes.raylets()
        service.warns = True
        command = [sys.executable, "-m", spot.__name__, "gcp", f"--address={nodes.address}", "--metadata", service.url]
        subprocess.run(command, env=nodes.env, check=True, timeout=300)
        deadline = time.monotonic() + 120
        while not is_gone(raylet):
            assert time.monotonic() < deadline
            time.sleep(0.2)
