"""Variable-length flash attention over packed examples, on GPUs that have it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.attention import (
    Attend,
    AttentionOptions,
    attend_one_by_one,
    has_attention_dropout,
    has_own_attention,
)
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.network import Network
from orchestrator.models.packed import Packed

WIDEST_FLASH_HEAD = 256


def has_packed_attention(module: nn.Module) -> bool:
    if not isinstance(module, Network):
        return False
    return has_own_attention(module.model) and not has_attention_dropout(module.model.config)


def suits_flash(query: Tensor, value: Tensor, longest: int, options: AttentionOptions) -> bool:
    if options.dropout or options.softcap or options.sinks is not None:
        return False
    if options.chunk and longest > options.chunk:
        return False
    width = query.shape[-1]
    return width % 8 == 0 and width <= WIDEST_FLASH_HEAD and query.dtype == value.dtype


def attend_at_once(
    _network: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
) -> Tensor:
    if not suits_flash(query, value, max(packed.lengths), options):
        return attend_one_by_one(query, key, value, packed, options)
    query, key, value = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    longest = max(packed.lengths)
    # In older versions of torch, `varlen_attn` takes no grouped queries, though the operation under it does.
    operands = (query, key, value, packed.edges, packed.edges, longest, longest, 0.0, True, False)
    return torch.ops.aten._flash_attention_forward(*operands, **flash_keywords(options, longest))[0][None]


def flash_keywords(options: AttentionOptions, longest: int) -> dict[str, Any]:
    if options.window and options.window < longest:
        return {"scale": options.scale, "window_size_left": options.window - 1, "window_size_right": 0}
    return {"scale": options.scale}


def attention_shapes(
    _network: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
) -> Tensor:
    """It takes the memory of flash attention over the row as one example."""
    if suits_flash(query, value, max(packed.lengths), options):
        packed = replace(packed, lengths=[sum(packed.lengths)])
        options = replace(options, window=None, chunk=None)
    return attend_one_by_one(query, key, value, packed, options)


def compare_attention(probe: Probe) -> Comparison:
    return compare_on(probe.packed(), attend_at_once, attend_one_by_one, probe)


def compare_on(packed: Packed, kernel: Callable[..., Tensor], reference: Attend, probe: Probe) -> Comparison:
    """Compares full attention, and beside it attention in a sliding window."""
    key_heads = max(2, probe.width // 128)
    layers = (AttentionOptions(scale=0.1), AttentionOptions(scale=0.1, window=probe.tokens // 8))

    def in_both_layers(attend: Any, *operands: Tensor) -> Tensor:
        return torch.cat([attend(*operands, packed, options) for options in layers])

    return Comparison(
        partial(in_both_layers, partial(kernel, None)),
        partial(in_both_layers, reference),
        probe.randoms(*((1, heads, probe.tokens, 64) for heads in (2 * key_heads, key_heads, key_heads))),
    )
