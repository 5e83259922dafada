"""Liger's RMSNorm, SwiGLU and rotary embedding (RoPE), in transformers' modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from orchestrator.models.families.table import ROTARY_ATTENTIONS, SWIGLU_MLPS
from orchestrator.models.kernel_api.kernel import is_of_transformers
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernel_api.shape_rules import keeping

Tensor = torch.Tensor

_HEAD_WIDTH = 64


def rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    in_place = False  # else it overwrites the gradient that it is given
    return LigerRMSNormFunction.apply(inputs, norm.weight, norm.variance_epsilon, 0.0, "llama", in_place)


def zero_centered_norm(norm: Any, inputs: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    in_place = False
    return LigerRMSNormFunction.apply(inputs, norm.weight, norm.eps, 1.0, "gemma", in_place)


def rms_norm_shapes(norm: Any, inputs: Tensor) -> Tensor:
    factors = inputs.new_empty(inputs.shape[:-1], dtype=torch.float32)
    return keeping(inputs.contiguous(), norm.weight, factors)


def is_swiglu(module: Any) -> bool:
    return is_of_transformers(module, SWIGLU_MLPS) and module.config.hidden_act in ("silu", "swish")


def swiglu(mlp: Any, inputs: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(inputs), mlp.up_proj(inputs)))


def swiglu_shapes(mlp: Any, inputs: Tensor) -> Tensor:
    return mlp.down_proj(keeping(mlp.gate_proj(inputs), mlp.up_proj(inputs), reuses_operands=True))


def compare_swiglu(probe: Probe) -> Comparison:
    from transformers.models.llama.modeling_llama import LlamaMLP

    mlp = probe.filled(lambda: LlamaMLP(_llama_config(probe)))
    return Comparison.of_forward(mlp, swiglu, probe.random(1, probe.tokens, probe.width, seed=1))


def is_rotary_attention(module: Any) -> bool:
    """Each family has an eager attention of its own, which is not in transformers' table."""
    return is_of_transformers(module, ROTARY_ATTENTIONS) and module.config._attn_implementation != "eager"


def _attention(
    rotate: Callable[..., tuple[Tensor, Tensor]],
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The layer's own forward pass, which calls its rotation as a global that no instance can replace."""
    if cache is not None:
        return type(layer).forward(layer, hidden_states, position_embeddings, attention_mask, cache=cache, **options)

    def heads(projection: nn.Module, norm: nn.Module | None = None) -> Tensor:
        projected = projection(hidden_states).unflatten(-1, (-1, layer.head_dim))
        return (norm(projected) if norm else projected).transpose(1, 2)

    query = heads(layer.q_proj, getattr(layer, "q_norm", None))
    key = heads(layer.k_proj, getattr(layer, "k_norm", None))
    value = heads(layer.v_proj)
    query, key = rotate(query, key, *position_embeddings)
    if window := getattr(layer, "sliding_window", getattr(layer.config, "sliding_window", None)):
        options["sliding_window"] = window
    attend = ALL_ATTENTION_FUNCTIONS[layer.config._attn_implementation]
    dropout = layer.attention_dropout if layer.training else 0.0
    outputs, weights = attend(
        layer, query, key, value, attention_mask, dropout=dropout, scaling=layer.scaling, **options
    )
    return layer.o_proj(outputs.flatten(2)), weights


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply(query, key, cos, sin)


class _RotationShapes(torch.autograd.Function):
    """Liger rotates in place, forward and back, after copying what is not laid out token by token."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, *angles: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(*angles)
        return _by_token(query), _by_token(key)

    @staticmethod
    def backward(_context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *map(_by_token, gradients), None, None


def _by_token(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


rotary_attention = partial(_attention, _rotate)
rotary_attention_shapes = partial(_attention, _RotationShapes.apply)


def compare_rotary_attention(probe: Probe) -> Comparison:
    from transformers.models.llama.modeling_llama import LlamaAttention

    layer = probe.filled(lambda: LlamaAttention(_llama_config(probe), layer_idx=0))
    angles = probe.random(1, probe.tokens, _HEAD_WIDTH // 2).repeat(1, 1, 2)
    rotation = angles.cos(), angles.sin()
    return Comparison(
        lambda hidden: rotary_attention(layer, hidden, rotation)[0],
        lambda hidden: layer(hidden, rotation)[0],
        probe.randoms((1, probe.tokens, probe.width)),
        list(layer.parameters()),
    )


def _llama_config(probe: Probe) -> Any:
    from transformers import LlamaConfig

    key_heads = max(1, probe.width // (2 * _HEAD_WIDTH))
    return LlamaConfig(
        hidden_size=probe.width,
        intermediate_size=3 * probe.width,
        num_attention_heads=2 * key_heads,
        num_key_value_heads=key_heads,
        head_dim=_HEAD_WIDTH,
        attn_implementation="sdpa",
    )
