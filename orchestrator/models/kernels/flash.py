"""Variable-length flash attention over packed examples, on GPUs that have it."""

import inspect
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.packed import Packed
from orchestrator.models.packing import attend_one_by_one

Tensor = torch.Tensor

WIDEST_FLASH_HEAD = 256
_CAUSAL = (-1, 0)  # a window of all tokens before, and none after


def _suits(query: Tensor, value: Tensor, dropout: float) -> bool:
    width = query.shape[-1]
    return not dropout and width % 8 == 0 and width <= WIDEST_FLASH_HEAD and query.dtype == value.dtype


def attend_at_once(
    _network: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packed: Packed,
    dropout: float,
    scale: float | None,
) -> Tensor:
    if not _suits(query, value, dropout):
        return attend_one_by_one(module, query, key, value, packed, dropout, scale)
    query, key, value = (it[0].transpose(0, 1) for it in (query, key, value))
    return causal_varlen(query, key, value, packed.edges, max(packed.lengths), scale)[None]


def attention_shapes(
    _network: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packed: Packed,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """It takes the memory of flash attention over the row as one example."""
    if _suits(query, value, dropout):
        packed = replace(packed, lengths=[sum(packed.lengths)])
    return attend_one_by_one(module, query, key, value, packed, dropout, scale)


def causal_varlen(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, longest: int, scale: float | None
) -> Tensor:
    """Queries, keys, values and the result are [tokens, heads, width]."""
    from torch.nn.attention.varlen import varlen_attn

    operands = (query, key, value, edges, edges, longest, longest)
    if _has_grouped_varlen():
        is_grouped = query.shape[1] != key.shape[1]
        return cast(Tensor, varlen_attn(*operands, scale=scale, window_size=_CAUSAL, enable_gqa=is_grouped))
    # The operation under an older torch's function takes a scale and grouped queries already.
    return torch.ops.aten._flash_attention_forward(*operands, 0.0, True, False, scale=scale)[0]


@cache
def _has_grouped_varlen() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def compare_attention(probe: Probe) -> Comparison:
    module: Any = SimpleNamespace(num_key_value_groups=2)
    third = probe.tokens // 3
    packed = Packed.of(torch.tensor([probe.tokens - third - 1, 1, third]), probe.device, attend_one_by_one)
    key_heads = max(2, probe.width // 128)
    return Comparison(
        partial(attend_at_once, None, module, packed=packed, dropout=0.0, scale=0.1),
        partial(attend_one_by_one, module, packed=packed, dropout=0.0, scale=0.1),
        probe.randoms(*((1, heads, probe.tokens, 64) for heads in (2 * key_heads, key_heads, key_heads))),
    )
