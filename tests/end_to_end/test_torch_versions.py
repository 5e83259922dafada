"""The engine, the kernels and the planner work on the oldest and the newest torch and Python: make test-torches"""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TESTS = ["tests/engine", "tests/models/kernels", "tests/planner"]


@pytest.mark.parametrize("which", ["oldest", "newest"])
def test_the_tests_of_the_engine_and_the_planner_pass(which):
    prefix = ROOT / ".torches" / which
    if not (prefix / "installed").exists():
        pytest.skip("needs the environments that `make test-torches` makes")
    # conda-forge's torch needs its own C++ library, and a wheel that is imported first would load the system's.
    environment = os.environ | {"LD_PRELOAD": str(prefix / "lib/libstdc++.so.6"), "PYTHONPATH": str(ROOT)}

    def python(*words):
        done = subprocess.run(
            [prefix / "bin/python", *words], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
        return done.stdout

    torch = Version(python("-c", "import torch; print(torch.__version__)"))
    assert torch.release[:2] == (2, 10) if which == "oldest" else torch > Version(metadata.version("torch"))
    print(torch, python("-m", "pytest", "-q", *TESTS).splitlines()[-1], file=sys.stderr)
