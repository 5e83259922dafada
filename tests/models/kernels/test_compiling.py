"""Our Triton kernels compile for real GPUs, with the arguments that they are really launched with."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from orchestrator import models
from orchestrator.models.kernel_api.features import TRITON
from orchestrator.models.kernel_api.self_check import Probe
from orchestrator.models.kernels.table import KERNELS

TARGETS = {
    "V100": GPUTarget("cuda", 70, 32),
    "T4": GPUTarget("cuda", 75, 32),
    "A100": GPUTarget("cuda", 80, 32),
    "H100": GPUTarget("cuda", 90, 32),
    "MI300": GPUTarget("hip", "gfx942", 64),
}
SHARED_MEMORY_OF_ALL = 48 * 1024


def all_kernels():
    modules = pkgutil.walk_packages(models.__path__, f"{models.__name__}.")
    names = [module.name for module in modules if ".triton_" in module.name]
    members = (item for name in names for item in vars(importlib.import_module(name)).items())
    return {it for name, it in members if isinstance(it, JITFunction) and not name.startswith("_")}


@pytest.mark.parametrize(
    ("card", "dtype", "tokens"),
    [
        ("T4", torch.float16, 80),
        ("A100", torch.bfloat16, 75),
        ("H100", torch.bfloat16, 1),  # Triton makes a constant of every argument that is 1
        ("MI300", torch.bfloat16, 80),
        pytest.param("H100", torch.float32, 80, marks=pytest.mark.slow),
        pytest.param("V100", torch.float16, 80, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_kernel_compiles(monkeypatch, tmp_path, card, dtype, tokens):
    binaries = {}

    def compile_only(function, grid):
        def launch(*arguments, **options):
            binaries[function] = function.run(*arguments, grid=grid, warmup=True, **options)

        return launch

    without_a_gpu = SimpleNamespace(
        get_current_device=lambda: card, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[card]
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "_active", without_a_gpu)
    monkeypatch.setattr(JITFunction, "__getitem__", compile_only)
    for kernel in KERNELS:
        if kernel.needs == (TRITON,):
            kernel.compare(Probe(torch.device("cpu"), dtype, tokens, width=64)).error()
    assert binaries.keys() == all_kernels()
    for binary in binaries.values():
        assert binary.asm["hsaco" if card == "MI300" else "cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY_OF_ALL
