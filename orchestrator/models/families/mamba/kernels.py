"""Fused scans for Mamba's mixers: those of `mamba-ssm`, and our own in Triton."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from orchestrator.models.families.mamba.scans import dual_scan, selective_scan
from orchestrator.models.kernel_api.features import TRITON, Capabilities, Feature
from orchestrator.models.kernel_api.kernel import Kernel
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernel_api.shape_rules import keeping
from orchestrator.spec.kernels import INSTALL_FUSED

Tensor = torch.Tensor

_STATES = 16
_DUAL_CHUNK_TOKENS = 256
_SSM_CHUNK_TOKENS = 2048


def _has_mamba_ssm(_device: Capabilities) -> bool:
    return find_spec("mamba_ssm") is not None


MAMBA_SSM = Feature("mamba-ssm", _has_mamba_ssm, "Mamba uses our own scans", INSTALL_FUSED, "mamba_ssm")


def is_mamba_mixer(module: nn.Module) -> bool:
    return getattr(module, "reference_scan", None) is selective_scan


def is_mamba2_mixer(module: nn.Module) -> bool:
    return getattr(module, "reference_scan", None) is dual_scan


def triton_scan(_mixer: Any, *operands: Tensor, continues: Tensor | None = None) -> Tensor:
    from orchestrator.models.families.mamba.triton_ops.selective_scan import selective_scan

    x, dt, a, b, c = operands
    return selective_scan(x, dt, a, b, c, continues)


def ssm_scan(_mixer: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    x, dt, b, c = (it.mT.contiguous() for it in (x, dt, b, c))
    return selective_scan_fn(x, dt, a, b, c).mT


def ssm_scan_shapes(_mixer: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    starts = a.new_empty(len(x), -(-x.shape[1] // _SSM_CHUNK_TOKENS), 2, *a.shape)
    return keeping(*(it.mT.contiguous() for it in (x, dt, b, c)), a, starts).mT


def ssm_dual_scan(_mixer: Any, *operands: Tensor) -> Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined(*operands, chunk_size=_DUAL_CHUNK_TOKENS)


def ssm_dual_scan_shapes(_mixer: Any, *operands: Tensor) -> Tensor:
    """Its scratch memory is not known, and is taken to be no more than that of the reference."""
    return dual_scan(*operands)[0]


def compare_scan(scan: Callable[..., Tensor], probe: Probe, packed: bool = False) -> Comparison:
    rows, channels = (1, probe.tokens), 2 * probe.width
    x, dt, a, b, c = probe.randoms(
        (*rows, channels), (*rows, channels), (channels, _STATES), (*rows, _STATES), (*rows, _STATES)
    )
    options = {"continues": probe.continues()} if packed else {}
    return Comparison(
        partial(scan, None, **options),
        lambda *operands: selective_scan(*operands, **options)[0],
        [x, dt.sigmoid() / 8, -a.float().exp(), b, c],
    )


def compare_dual_scan(probe: Probe) -> Comparison:
    rows, heads = (1, probe.tokens + _DUAL_CHUNK_TOKENS), max(2, probe.width // 32)
    x, dt, a, b, c = probe.randoms(
        (*rows, heads, 64), (*rows, heads), (heads,), (*rows, 1, _STATES), (*rows, 1, _STATES)
    )
    return Comparison(
        partial(ssm_dual_scan, None),
        lambda *operands: dual_scan(*operands)[0],
        [x, dt.float().sigmoid() / 8, -a.float().exp(), b, c],
    )


KERNELS = (
    Kernel(
        "mamba-ssm's scan",
        is_mamba_mixer,
        ssm_scan,
        partial(compare_scan, ssm_scan),
        needs=(MAMBA_SSM,),
        applies=lambda setting: not setting.packing,  # it cannot start anew within a row
        method="scan",
        shape_rule=ssm_scan_shapes,
    ),
    Kernel(
        "Triton selective scan",
        is_mamba_mixer,
        triton_scan,
        partial(compare_scan, triton_scan, packed=True),
        needs=(TRITON,),
        method="scan",
    ),
    Kernel(
        "mamba-ssm's Mamba-2 scan",
        is_mamba2_mixer,
        ssm_dual_scan,
        compare_dual_scan,
        needs=(MAMBA_SSM,),
        method="scan",
        shape_rule=ssm_dual_scan_shapes,
    ),
)
