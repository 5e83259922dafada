"""What a kernel may need of a machine, and whether this one has it."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from orchestrator.models.packing import has_flash_attention
from orchestrator.spec.kernels import INSTALL_FUSED, TRITON_REMEDY

_OLDEST_FOR_TRITON = (7, 0)  # CUDA's compute capability
_AMD_WITHOUT_TRITON = ("gfx8", "gfx900", "gfx906")


class Feature(NamedTuple):
    is_present: Callable[[torch.device, torch.dtype], bool]
    lack: str
    """Says why a kernel is not used where this is absent."""
    remedy: str = ""
    """For a kernel that needs it, and fails."""


def _has_triton(device: torch.device, _dtype: torch.dtype) -> bool:
    if device.type == "cpu":
        can_run = os.environ.get("TRITON_INTERPRET") == "1"
    elif torch.version.hip:
        can_run = not torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_WITHOUT_TRITON)
    else:
        can_run = torch.cuda.get_device_capability(device) >= _OLDEST_FOR_TRITON
    return can_run and find_spec("triton") is not None


def _has_liger(device: torch.device, _dtype: torch.dtype) -> bool:
    return device.type == "cuda" and find_spec("liger_kernel") is not None


def _has_mamba_ssm(_device: torch.device, _dtype: torch.dtype) -> bool:
    return find_spec("mamba_ssm") is not None


TRITON = Feature(_has_triton, "it needs a GPU from Volta on; the same is computed in plain PyTorch", TRITON_REMEDY)
LIGER = Feature(_has_liger, "it needs a GPU; the same is computed in plain PyTorch")
FLASH = Feature(has_flash_attention, "it needs a GPU from Ampere on; packed examples are attended one by one")
MAMBA_SSM = Feature(_has_mamba_ssm, "Mamba uses our own scans", INSTALL_FUSED)
FEATURES = {"Triton": TRITON, "Liger": LIGER, "flash attention": FLASH, "mamba-ssm": MAMBA_SSM}


def features_of(device: torch.device, dtype: torch.dtype) -> list[Feature]:
    return [feature for feature in FEATURES.values() if feature.is_present(device, dtype)]
