"""Examples laid end to end in one row, with an attention or a scan that keeps them apart."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from orchestrator.models.families.table import family_of
from orchestrator.models.kernel_api.features import has_flash_attention
from orchestrator.models.packed import Attend, Packed

Tensor = torch.Tensor

PACKABLE = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "smollm3", "granite", "cohere"),
    *("gemma", "phi", "phi3", "olmo2", "gpt2", "gpt_neox"),
)
"""Decoders whose tokens meet only in attention. The tests hold each against single examples."""
_ATTENTION = "sdpa_by_example"


def has_own_attention(model: PreTrainedModel) -> bool:
    """Whether `prepare_for_packing` gives it our attention."""
    return model.config.model_type in PACKABLE and model.config._attn_implementation in ("sdpa", _ATTENTION)


def why_not_packable(model: PreTrainedModel, longest_example: int) -> str | None:
    config = model.config
    if not has_own_attention(model) and not family_of(config).packed_inputs:
        return f"{config.model_type} models cannot keep packed examples apart"
    if longest_example > (window := getattr(config, "sliding_window", None) or longest_example):
        return f"an example is longer than the model's sliding window of {window:,} tokens"
    return None


def prepare_for_packing(model: PreTrainedModel) -> None:
    """If it can be packed. It goes on to take padded batches as well."""
    if not has_own_attention(model):
        return
    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    model.config._attn_implementation = _ATTENTION


def causal_mask(model: PreTrainedModel, input_ids: Tensor) -> Tensor | None:
    """Stands for no mask. Given none, transformers waits for the device, to look for packed examples."""
    is_plain = model.config._attn_implementation == _ATTENTION and not getattr(model.config, "sliding_window", None)
    return input_ids.new_zeros(1, 1, 1, 1, dtype=torch.int32) if is_plain else None


def has_attention_dropout(config: PreTrainedConfig) -> bool:
    return any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))


def packed_inputs(model: PreTrainedModel, input_ids: Tensor, lengths: Tensor, attend: Attend) -> dict[str, Any]:
    packed = Packed.of(lengths, input_ids.device, attend)
    if own_inputs := family_of(model.config).packed_inputs:
        return {"input_ids": input_ids, **own_inputs(packed)}
    return {
        "input_ids": input_ids,
        "position_ids": packed.positions,
        # A mask of four dimensions is passed on as it is, so none is built. Any other attention refuses this type.
        "attention_mask": input_ids.new_zeros(1, 1, 1, 1),
        "packed": packed,
    }


def attend_one_by_one(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout: float, scale: float | None
) -> Tensor:
    # Split with the tokens first, so that the gradients are joined in the layout of the projections.
    parts = (it.transpose(1, 2).split(packed.lengths, dim=1) for it in (query, key, value))
    outputs = [
        _causal(module, *(it.transpose(1, 2) for it in example), dropout=dropout, scaling=scale)
        for example in zip(*parts, strict=True)
    ]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def _causal(module: Any, *operands: Tensor, **options: Any) -> Tensor:
    query, key, value = operands
    if query.is_cuda and key.shape[1] < query.shape[1] and not has_flash_attention(query.device, query.dtype):
        # On such a card, shared key heads would get the kernel whose memory is quadratic.
        key, value = (repeat_kv(it, query.shape[1] // it.shape[1]) for it in (key, value))
        module = None
    return sdpa_attention_forward(module, query, key, value, None, **options)[0]


@torch.compiler.disable  # else each set of lengths would be compiled anew
def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if packed := options.pop("packed", None):
        dropout, scale = options.get("dropout", 0.0), options.get("scaling")
        return packed.attend(module, query, key, value, packed, dropout, scale), None
    if mask is None or mask.dtype == torch.int32:
        return _causal(module, query, key, value, **options), None
    return sdpa_attention_forward(module, query, key, value, mask, **options)
