import re
import tomllib

import pytest
from packaging.utils import canonicalize_name

from orchestrator.spec.kernels import INSTALL_FUSED
from tests.cluster_files.files import LAUNCHERS, ROOT, cluster_spec, launcher

PIN = re.compile(r"([\w-]+)==([\w.]+)")
PINS = {canonicalize_name(name): version for name, version in PIN.findall((ROOT / "constraints.txt").read_text())}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (ROOT / "infra/Dockerfile").read_text()
INSTALL = (ROOT / "clusters/setup/install.sh").read_text()
CUDA_OF_TORCH = {"2.13.0": "13.0"}  # from the requirements of its Linux wheel; a new one may need newer drivers


def test_the_image_has_the_pinned_ray_and_torchs_cuda():
    python, cuda = PROJECT["requires-python"].removeprefix(">="), CUDA_OF_TORCH[PINS["torch"]]
    tag = f"{PINS['ray']}-py{python.replace('.', '')}-cu{cuda.replace('.', '')}"
    assert re.findall(r"^FROM (.*)", DOCKERFILE, re.MULTILINE) == [f"rayproject/ray:{tag}"]
    assert f"python=python{python}\n" in INSTALL and f"CUDA {cuda}" in INSTALL


def test_the_images_mamba_is_the_one_that_users_are_told_to_install():
    assert dict(PIN.findall(DOCKERFILE))["mamba-ssm"] == dict(PIN.findall(INSTALL_FUSED))["mamba-ssm"]


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_a_manifest_names_the_pinned_ray(name):
    assert cluster_spec(name)["rayVersion"] == PINS["ray"]


def test_every_install_is_pinned():
    commands = [*DOCKERFILE.replace("\\\n", "").splitlines(), *INSTALL.splitlines()]
    for config in map(launcher, LAUNCHERS):
        commands += config["head_setup_commands"] + config["worker_setup_commands"]
    installs = [command for command in commands if "pip install" in command]
    assert installs and [each for each in installs if "constraints.txt" not in each and not PIN.search(each)] == []


def test_no_file_contradicts_the_constraints():
    texts = [DOCKERFILE, *(path.read_text() for path in ROOT.glob("clusters/**/*.*"))]
    pins = [(canonicalize_name(name), version) for text in texts for name, version in PIN.findall(text)]
    assert pins and [(name, version) for name, version in pins if PINS.get(name, version) != version] == []


def test_the_image_is_built_from_files_that_docker_is_sent():
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = [name for line in DOCKERFILE.splitlines() if line.startswith("COPY") for name in line.split()[2:-1]]
    assert sorted(copied) == sorted(sent) and all((ROOT / name).exists() for name in copied)
