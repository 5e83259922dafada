"""What a kernel may need of a machine, and whether this one has it."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from orchestrator.spec.kernels import TRITON_REMEDY

_OLDEST_FOR_TRITON = (7, 0)  # CUDA's compute capability
_AMD_WITHOUT_TRITON = ("gfx8", "gfx900", "gfx906")


class Capabilities(NamedTuple):
    """What a device can run in the job's precision. A worker asks its device; the planner goes by the kind of card."""

    is_gpu: bool
    runs_triton: bool
    has_flash_attention: bool

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Capabilities":
        return cls(device.type == "cuda", _runs_triton(device), has_flash_attention(device, dtype))


class Feature(NamedTuple):
    name: str
    is_present: Callable[[Capabilities], bool]
    lack: str
    """Says why a kernel is not used where this is absent."""
    remedy: str = ""
    """Says what to do when a kernel that needs it fails its self-check."""
    optional_package: str = ""
    """The package to import, if it is no dependency of ours and users install it themselves."""


def _runs_triton(device: torch.device) -> bool:
    if device.type == "cpu":
        return os.environ.get("TRITON_INTERPRET") == "1"
    if torch.version.hip:
        return not torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_WITHOUT_TRITON)
    return torch.cuda.get_device_capability(device) >= _OLDEST_FOR_TRITON


def _has_triton(device: Capabilities) -> bool:
    return device.runs_triton and find_spec("triton") is not None


def _has_liger(device: Capabilities) -> bool:
    return device.is_gpu and find_spec("liger_kernel") is not None


def _has_fla(device: Capabilities) -> bool:
    return device.is_gpu and find_spec("fla") is not None


def _is_cpu(device: Capabilities) -> bool:
    return not device.is_gpu


def _has_flash(device: Capabilities) -> bool:
    return device.has_flash_attention


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


TRITON = Feature(
    "Triton", _has_triton, "it needs a GPU from Volta on; the same is computed in plain PyTorch", TRITON_REMEDY
)
LIGER = Feature("Liger", _has_liger, "it needs a GPU; the same is computed in plain PyTorch")
FLA = Feature("flash-linear-attention", _has_fla, "it needs a GPU; the same is computed in plain PyTorch")
FLASH = Feature("flash attention", _has_flash, "it needs a GPU from Ampere on; packed examples are attended one by one")
CPU = Feature("CPU", _is_cpu, "it is for the CPU")
GROUPED_MM = Feature(
    "grouped products", _has_flash, "they need a GPU from Ampere on; a mixture's experts are multiplied one by one"
)
