"""Several Ray nodes on this machine, in a process of their own that takes orders on standard input."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.command import kill


class Nodes:
    def __init__(self, process, env):
        self._process, self.env = process, env
        self.address = self._answer()

    def _answer(self):
        return next(line for line in self._process.stdout if line.startswith("ready ")).split()[1]

    def raylets(self):
        return [child for child in self._process.children() if child.name() == "raylet"]

    def order(self, verb):
        """`add` or `remove` a node with one CPU. Gives its id."""
        print(verb, file=self._process.stdin, flush=True)
        return self._answer()


@contextmanager
def quiet_environment():
    """As for a private Ray, its home keeps a head from asking which cloud it is on."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": "for-this-test",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }


@contextmanager
def local_cluster():
    """A head with one CPU."""
    with quiet_environment() as env:
        command = [sys.executable, "-m", __name__]
        process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        try:
            yield Nodes(process, env)
        finally:
            kill([*process.children(recursive=True), process])
            process.wait()


def _serve():
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 2**27, "include_dashboard": False}
    cluster, added = Cluster(initialize_head=True, head_node_args=small), []
    print("ready", cluster.address, flush=True)
    for number, verb in enumerate(sys.stdin, start=2):
        if verb.strip() == "add":  # Train tells nodes apart by address
            added.append(node := cluster.add_node(node_ip_address=f"127.0.0.{number}", **small))
        else:
            cluster.remove_node(node := added.pop(), allow_graceful=False)
        print("ready", node.node_id, flush=True)


if __name__ == "__main__":
    _serve()
