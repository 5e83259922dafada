"""flash-linear-attention's kernels for the gated delta rule and for the gated norm that follows it.

The hybrids' Mamba-2 layers get the kernels of that family.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.families.hybrids.delta_rule import gated_delta_rule
from orchestrator.models.families.mamba.kernels import fla_layout
from orchestrator.models.kernel_api.features import FLA, TRITON
from orchestrator.models.kernel_api.kernel import Kernel, is_of_transformers, uncompiled
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernel_api.shape_rules import chunk_states, keeping, reading
from orchestrator.models.packed import Packed

_CHUNK_TOKENS = 64
_HEAD_WIDTH = 128
_GATED_NORMS = {"Qwen3_5RMSNormGated", "Qwen3_5MoeRMSNormGated", "Qwen3NextRMSNormGated"}


def is_delta_net(module: nn.Module) -> bool:
    return getattr(module, "reference_scan", None) is gated_delta_rule


def fla_delta_rule(_mixer: Any, *operands: Tensor, packed: Packed | None = None) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*operands, use_qk_l2norm_in_kernel=True, **fla_layout(packed))[0]


def delta_rule_shapes(_mixer: Any, *operands: Tensor, packed: Packed | None = None) -> Tensor:
    return _DeltaRuleShapes.apply(packed, *(operand.contiguous() for operand in operands))


class _DeltaRuleShapes(torch.autograd.Function):
    """Allocates and reads the large tensors that the library's kernels do, under its names for them."""

    @staticmethod
    def forward(
        context: Any, packed: Packed | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
    ) -> Tensor:
        reading(q, k)
        q = torch.empty_like(q)
        k = torch.empty_like(k)
        A = v.new_empty(*g.shape, _CHUNK_TOKENS)
        _w, _u, h, v_new = _DeltaRuleShapes.states(k, v, A, packed)
        reading(q, k, v_new, h)
        context.save_for_backward(q, k, v, torch.empty_like(g), beta, A)
        context.packed = packed
        return torch.empty_like(v)

    @staticmethod
    def states(k: Tensor, v: Tensor, A: Tensor, packed: Packed | None) -> tuple[Tensor, ...]:
        reading(k, v, A)
        w = k.new_empty(*v.shape[:-1], k.shape[-1])
        u = torch.empty_like(v)
        reading(k, w, u)
        return w, u, chunk_states(k, v, _CHUNK_TOKENS, packed, k.dtype), torch.empty_like(v)

    @staticmethod
    def backward(context: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, A = context.saved_tensors
        d_o = d_o.contiguous()
        w, u, h, v_new = _DeltaRuleShapes.states(k, v, A, context.packed)
        reading(q, k, d_o)
        d_u = torch.empty_like(u)
        reading(q, k, w, d_o, d_u)
        d_h = torch.empty_like(h)
        d_u = torch.empty_like(u)
        reading(q, k, v, v_new, A, h, d_o, d_h, d_u)
        d_q = torch.empty_like(w)
        d_k = torch.empty_like(w)
        d_v = torch.empty_like(v)
        reading(d_q, d_k)  # they are summed over the value heads that share a key head
        d_q = torch.empty_like(q)
        d_k = torch.empty_like(k)
        return None, d_q, d_k, d_v, torch.empty_like(g), torch.empty_like(beta)


def compare_delta_rule(probe: Probe) -> Comparison:
    rows = (1, probe.tokens)
    key_heads = max(1, probe.width // (2 * _HEAD_WIDTH))
    keys = (*rows, key_heads, _HEAD_WIDTH)
    gates = (*rows, 2 * key_heads)
    q, k, v, g, beta = probe.randoms(keys, keys, (*gates, _HEAD_WIDTH), gates, gates)
    packed = probe.packed()
    reference = partial(gated_delta_rule, continues=packed.continues)
    return Comparison(
        partial(fla_delta_rule, None, packed=packed),
        lambda *operands: reference(*operands)[0],
        [q, k, v, -g.float().sigmoid() / 8, beta.sigmoid()],
    )


def is_gated_norm(module: Any) -> bool:
    return is_of_transformers(module, _GATED_NORMS) and module.activation in ("silu", "swish")


def fla_gated_norm(norm: Any, inputs: Tensor, gate: Tensor) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(inputs, gate, norm.weight, None, activation="swish", eps=norm.variance_epsilon)


def gated_norm_shapes(norm: Any, inputs: Tensor, gate: Tensor) -> Tensor:
    reading(inputs, gate)
    factors = inputs.new_empty(inputs.shape[:-1], dtype=torch.float32)
    return keeping(inputs.contiguous(), gate.contiguous(), norm.weight, factors)


def compare_gated_norm(probe: Probe) -> Comparison:
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    norm: Any = probe.filled(lambda: Qwen3NextRMSNormGated(_HEAD_WIDTH))
    shape = (1, probe.tokens, max(2, probe.width // _HEAD_WIDTH), _HEAD_WIDTH)
    return Comparison(partial(fla_gated_norm, norm), norm, probe.randoms(shape, shape), [norm.weight])


KERNELS = (
    Kernel(
        "FLA's gated delta rule",
        is_delta_net,
        fla_delta_rule,
        compare_delta_rule,
        needs=(FLA, TRITON),
        method="scan",
        shape_rule=delta_rule_shapes,
    ),
    Kernel(
        "FLA's gated RMSNorm",
        is_gated_norm,
        fla_gated_norm,
        compare_gated_norm,
        needs=(FLA, TRITON),
        applies=uncompiled,
        shape_rule=gated_norm_shapes,
    ),
)
