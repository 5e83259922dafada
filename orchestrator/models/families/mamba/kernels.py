"""Fused scans for Mamba's mixers: those of `mamba-ssm` and flash-linear-attention (FLA), and our own in Triton.

Each takes the mixer, the operands of its reference scan, and the layout of the row if that is packed.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.families.mamba.scans import dual_scan, selective_scan
from orchestrator.models.kernel_api.features import FLA, TRITON, Capabilities, Feature
from orchestrator.models.kernel_api.kernel import Kernel, Setting
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernel_api.shape_rules import chunk_states, keeping, reading
from orchestrator.models.packed import Packed
from orchestrator.spec.kernels import INSTALL_FUSED

_STATES = 16
_DUAL_CHUNK_TOKENS = 256
_SSM_CHUNK_TOKENS = 2048
_FLA_CHUNK_TOKENS = 64


def _has_mamba_ssm(_device: Capabilities) -> bool:
    return find_spec("mamba_ssm") is not None


MAMBA_SSM = Feature("mamba-ssm", _has_mamba_ssm, "Mamba uses our own scans", INSTALL_FUSED, "mamba_ssm")


def is_mamba_mixer(module: nn.Module) -> bool:
    return getattr(module, "reference_scan", None) is selective_scan


def is_mamba2_mixer(module: nn.Module) -> bool:
    return getattr(module, "reference_scan", None) is dual_scan


def _unpacked(setting: Setting) -> bool:
    """We give `mamba-ssm`'s scans no packed rows, as Mamba's cannot restart within a row."""
    return not setting.packing


def triton_scan(_mixer: Any, *operands: Tensor, packed: Packed | None = None) -> Tensor:
    from orchestrator.models.families.mamba.triton_ops.selective_scan import selective_scan

    x, dt, A, B, C = operands
    return selective_scan(x, dt, A, B, C, None if packed is None else packed.continues)


def ssm_scan(_mixer: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, packed: None = None) -> Tensor:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    assert packed is None
    x, dt, B, C = (sequence.mT.contiguous() for sequence in (x, dt, B, C))
    return selective_scan_fn(x, dt, A, B, C).mT


def ssm_scan_shapes(_mixer: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **_: None) -> Tensor:
    starts = A.new_empty(len(x), math.ceil(x.shape[1] / _SSM_CHUNK_TOKENS), 2, *A.shape)
    return keeping(*(sequence.mT.contiguous() for sequence in (x, dt, B, C)), A, starts).mT


def ssm_dual_scan(_mixer: Any, *operands: Tensor, packed: None = None) -> Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    assert packed is None
    return mamba_chunk_scan_combined(*operands, chunk_size=_DUAL_CHUNK_TOKENS)


def ssm_dual_scan_shapes(_mixer: Any, *operands: Tensor, **_: None) -> Tensor:
    """Its scratch memory is not known, and is taken to be no more than that of the reference."""
    return dual_scan(*operands)[0]


def fla_dual_scan(_mixer: Any, *operands: Tensor, packed: Packed | None = None) -> Tensor:
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_simple_gla(*_as_linear_attention(*operands), scale=1.0, **fla_layout(packed))[0]


def fla_layout(packed: Packed | None) -> dict[str, Tensor]:
    """Gives FLA's arguments for a packed row. With a copy of the edges on the CPU, it need not wait for the device."""
    if packed is None:
        return {}
    return {"cu_seqlens": packed.edges, "cu_seqlens_cpu": packed.edges_on_cpu}


def _as_linear_attention(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, ...]:
    """Mamba-2's scan is linear attention with a decay for each head. Gives queries, keys, values and log decays."""
    heads_in_a_group = x.shape[2] // B.shape[2]
    queries = C.repeat_interleave(heads_in_a_group, dim=2)
    keys = B.repeat_interleave(heads_in_a_group, dim=2)
    return queries, keys, (x * dt[..., None].to(x.dtype)).contiguous(), dt * A


def fla_dual_scan_shapes(_mixer: Any, *operands: Tensor, packed: Packed | None = None) -> Tensor:
    return _LinearAttentionShapes.apply(packed, *_as_linear_attention(*operands))


class _LinearAttentionShapes(torch.autograd.Function):
    """Allocates and reads the large tensors that the library's kernels do, under its names for them."""

    @staticmethod
    def forward(context: Any, packed: Packed | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        h = chunk_states(k, v, _FLA_CHUNK_TOKENS, packed, k.dtype)
        reading(k, v, q, k, v, h)
        context.save_for_backward(q, k, v, torch.empty_like(g))
        context.packed = packed
        return torch.empty_like(v)

    @staticmethod
    def backward(context: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g = context.saved_tensors
        d_o = d_o.contiguous()
        h = chunk_states(k, v, _FLA_CHUNK_TOKENS, context.packed, torch.float32)
        d_h = torch.empty_like(h)
        reading(k, v, q, d_o, q, k, v, h, d_o, d_h, q, k, d_o, d_h)
        return None, *(torch.empty_like(operand) for operand in (q, k, v, g))


def _comparison(
    scan: Callable[..., Tensor], reference: Callable[..., tuple], operands: list[Tensor], packed: Packed | None
) -> Comparison:
    continues = None if packed is None else packed.continues
    return Comparison(
        partial(scan, None, packed=packed), lambda *leaves: reference(*leaves, continues=continues)[0], operands
    )


def compare_scan(scan: Callable[..., Tensor], probe: Probe, packed: bool = False) -> Comparison:
    sequence = (1, probe.tokens, 2 * probe.width)
    states = (1, probe.tokens, _STATES)
    x, dt, A, B, C = probe.randoms(sequence, sequence, (2 * probe.width, _STATES), states, states)
    operands = [x, dt.sigmoid() / 8, -A.float().exp(), B, C]
    return _comparison(scan, selective_scan, operands, probe.packed() if packed else None)


def compare_dual_scan(scan: Callable[..., Tensor], probe: Probe, packed: bool = False) -> Comparison:
    probe = probe._replace(tokens=probe.tokens + _DUAL_CHUNK_TOKENS)
    heads = max(2, probe.width // 32)
    steps = (1, probe.tokens, heads)
    states = (1, probe.tokens, 1, _STATES)
    x, dt, A, B, C = probe.randoms((*steps, 64), steps, (heads,), states, states)
    operands = [x, dt.float().sigmoid() / 8, -A.float().exp(), B, C]
    return _comparison(scan, dual_scan, operands, probe.packed() if packed else None)


KERNELS = (
    Kernel(
        "mamba-ssm's scan",
        is_mamba_mixer,
        ssm_scan,
        partial(compare_scan, ssm_scan),
        needs=(MAMBA_SSM,),
        applies=_unpacked,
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
        partial(compare_dual_scan, ssm_dual_scan),
        needs=(MAMBA_SSM,),
        applies=_unpacked,
        method="scan",
        shape_rule=ssm_dual_scan_shapes,
    ),
    Kernel(
        "FLA's Mamba-2 scan",
        is_mamba2_mixer,
        fla_dual_scan,
        partial(compare_dual_scan, fla_dual_scan, packed=True),
        needs=(FLA, TRITON),
        method="scan",
        shape_rule=fla_dual_scan_shapes,
    ),
)
