import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from orchestrator import Run
from tests.cluster_files.files import filled
from tests.cluster_files.machines import network, wait_for

pytestmark = pytest.mark.slow

TUNNEL = "http://127.0.0.1:8266"
NODES = "import json, ray; ray.init(); print('NODES', json.dumps([node['Resources'] for node in ray.nodes()]))"


@pytest.fixture
def site():
    for program in ("sshd", "ssh", "rsync", "ip", "unshare", "nsenter"):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root, for namespaces")
    if shutil.which("nvidia-smi"):
        pytest.skip("needs a machine without GPUs, to play the head")
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder, network(Path(folder)) as made:
        yield made


def test_ray_up_then_a_job_through_the_tunnel_then_ray_down(site, tiny_job, tmp_path):
    def attempt(*words):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(site.command(*words), text=True, timeout=600, **streams)

    def run(*words):
        done = attempt(*words)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def listens(port):
        return bool(run("ss", "-Hltn", f"sport = :{port}").strip())

    def cpus():
        log = run("ray", "job", "submit", "--address", TUNNEL, "--", "python", "-c", NODES)
        return sorted(node.get("CPU", 0) for node in json.loads(log.rpartition("\nNODES ")[2].splitlines()[0]))

    head, worker = site.add_machine("127.0.0.1"), site.add_machine("127.0.0.2")
    file = site.folder / "cluster.yaml"
    file.write_text(filled("clusters/on-premises.yaml", SSH_KEY_PATH=site.key))
    job = tiny_job({"plan.zero": 3})
    (tmp_path / "job.yaml").write_text(job.model_dump_json(exclude_unset=True))

    run("ray", "up", "--yes", file)
    dashboard = site.command("ray", "dashboard", "--port", 8266, file)
    with subprocess.Popen(dashboard, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as tunnel:
        try:
            wait_for(lambda: listens(8266), 120, "the tunnel")
            wait_for(lambda: len(cpus()) == 2, 150, "the worker")
            assert cpus()[0] == 0 < cpus()[1]
            assert len({(home / ".ray/auth_token").read_text() for home in (site.home, head, worker)}) == 1
            refused = attempt("env", "RAY_AUTH_TOKEN=wrong", "ray", "job", "list", "--address", TUNNEL)
            assert refused.returncode and "Authentication" in refused.stdout
            submit = ["ray", "job", "submit", "--address", TUNNEL, "--working-dir", tmp_path]
            run(*submit, "--", "orchestrator", "run", "job.yaml")
        finally:
            tunnel.kill()
    assert Run(job.output.path).status == "finished"

    assert listens(6379)
    run("ray", "down", "--yes", file)
    assert not listens(6379) and not listens(8265)
