import subprocess

import pytest

from tests.support.command import has_only_loopback


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not has_only_loopback() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk]).returncode:
        pytest.skip("needs root in a namespace of its own, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
