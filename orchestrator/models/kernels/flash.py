"""Variable-length flash attention over packed examples, on GPUs that have it."""

import inspect
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from orchestrator.models.attention import (
    AttentionOptions,
    attend_one_by_one,
    has_attention_dropout,
    has_own_attention,
)
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.network import Network
from orchestrator.models.packed import Packed

WIDEST_FLASH_HEAD = 256
_ALL_EARLIER_TOKENS = -1


def has_packed_attention(module: nn.Module) -> bool:
    if not isinstance(module, Network):
        return False
    return has_own_attention(module.model) and not has_attention_dropout(module.model.config)


def _suits(query: Tensor, value: Tensor, packed: Packed, options: AttentionOptions) -> bool:
    if options.dropout or options.softcap or options.sinks is not None:
        return False
    if options.chunk and max(packed.lengths) > options.chunk:
        return False
    if options.window and max(packed.lengths) > options.window and not _has_grouped_varlen():
        return False
    width = query.shape[-1]
    return width % 8 == 0 and width <= WIDEST_FLASH_HEAD and query.dtype == value.dtype


def attend_at_once(
    _network: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
) -> Tensor:
    if not _suits(query, value, packed, options):
        return attend_one_by_one(query, key, value, packed, options)
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return causal_varlen(query, key, value, packed.edges, max(packed.lengths), options.scale, options.window)[None]


def attention_shapes(
    _network: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
) -> Tensor:
    """It takes the memory of flash attention over the row as one example."""
    if _suits(query, value, packed, options):
        packed = replace(packed, lengths=[sum(packed.lengths)])
        options = replace(options, window=None, chunk=None)
    return attend_one_by_one(query, key, value, packed, options)


def causal_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Tensor,
    longest: int,
    scale: float | None,
    window: int | None = None,
) -> Tensor:
    """Queries, keys, values and the result are [tokens, heads, width]."""
    from torch.nn.attention.varlen import varlen_attn

    operands = (query, key, value, edges, edges, longest, longest)
    if not _has_grouped_varlen():
        # The operation under an older torch's function takes a scale and grouped queries already.
        return torch.ops.aten._flash_attention_forward(*operands, 0.0, True, False, scale=scale)[0]
    earlier_tokens = window - 1 if window and window < longest else _ALL_EARLIER_TOKENS
    is_grouped = query.shape[1] != key.shape[1]
    return cast(Tensor, varlen_attn(*operands, scale=scale, window_size=(earlier_tokens, 0), enable_gqa=is_grouped))


@cache
def _has_grouped_varlen() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def compare_attention(probe: Probe) -> Comparison:
    """Compares full attention, and beside it attention in a sliding window."""
    packed = probe.packed()
    key_heads = max(2, probe.width // 128)
    layers = (AttentionOptions(scale=0.1), AttentionOptions(scale=0.1, window=probe.tokens // 8))

    def in_both_layers(attend: Any, *operands: Tensor) -> Tensor:
        return torch.cat([attend(*operands, packed, options) for options in layers])

    return Comparison(
        partial(in_both_layers, partial(attend_at_once, None)),
        partial(in_both_layers, attend_one_by_one),
        probe.randoms(*((1, heads, probe.tokens, 64) for heads in (2 * key_heads, key_heads, key_heads))),
    )
