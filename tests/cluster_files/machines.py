"""Machines on loopback addresses, each an sshd with a home and processes of its own, as `ray stop` ends all it sees."""

import os
import shlex
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import contextmanager
from pathlib import Path

from tests.cluster_files.files import ROOT

UNSHARE = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**28),
    "RAY_worker_niceness": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads 0 as "no isolation"
}


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)


def _lend_dependencies(home):
    """There is no network, so the environment that install.sh would make already sees this one's libraries."""
    folder = home / "finetune-orchestrator/.venv"
    venv.create(folder, symlinks=True, with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for old in [*packages.glob("setuptools*"), *packages.glob("*distutils*")]:  # too old to build the project
        subprocess.run(["rm", "-r", old], check=True)
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "bin/ray").write_text(f"#!{folder}/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
    (folder / "bin/ray").chmod(0o755)


class Network:
    """Only loopback. `command` runs in it as on the user's machine."""

    def __init__(self, folder, holder):
        self.folder, self.key, self._holder, self._servers = folder, folder / "key", holder, []
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        self.home = folder / "user"
        self.home.mkdir()

    def command(self, *words):
        enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts", "--mount", f"--wd={ROOT}"]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {"PATH": path, "HOME": self.home, "TMPDIR": self.home, "RAY_TMPDIR": self.home, **QUIET}
        return [*enter, *UNSHARE, "env", "-i", *(f"{key}={value}" for key, value in env.items()), *map(str, words)]

    def add_machine(self, address):
        home = self.folder / address
        _lend_dependencies(home)
        (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n")
        joining = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": len(self._servers) and 1}  # at 0, Ray lets no node join
        env = " ".join(f"{key}={value}" for key, value in {**QUIET, **joining, "RAY_TMPDIR": self.folder}.items())
        (home / "sshd_config").write_text(
            f"ListenAddress {address}\nHostKey {self.key}\nAuthorizedKeysFile {self.key}.pub\nStrictModes no\n"
            f"PasswordAuthentication no\nPidFile {home}/sshd.pid\nSetEnv {env}\n"
        )
        there = shlex.quote(str(home))
        script = (
            f"mkdir -p {there}/../ray {there}/ray && mount --bind {there}/ray {there}/../ray && "  # a disk of its own
            f"mount --bind {there}/passwd /etc/passwd && mount -t tmpfs tmpfs /run && mkdir -m 755 /run/sshd && "
            f"$(command -v sshd) -D -E {there}/sshd.log -f {there}/sshd_config; exit"  # bash stays, to reap orphans
        )
        self._servers.append(subprocess.Popen(self.command("bash", "-c", script)))
        wait_for((home / "sshd.pid").exists, 30, f"sshd on {address}")
        return home

    def close(self):
        for process in [*self._servers, self._holder]:
            process.kill()
            process.wait()


@contextmanager
def network(folder):
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    script = (
        'ip link set lo up && hostname localhost && mount --bind "$0/resolv.conf" /etc/resolv.conf && '
        'mount --bind -o ro "$1" "$1" && echo ready && exec cat'  # pip on a machine must not alter the lent libraries
    )
    command = ["unshare", "--net", "--uts", "--mount", "bash", "-c", script, folder, sysconfig.get_path("purelib")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "ready\n"
        made = Network(folder, holder)
        try:
            yield made
        finally:
            made.close()
