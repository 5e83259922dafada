"""The short causal convolution in front of a recurrent layer's scan. Hidden states are [batch, tokens, channels]."""

import torch
from torch import Tensor, nn
from transformers import Cache

from orchestrator.models.packed import Packed


def without_padding(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the padding to zero, so that it leaves no trace in a state. The mask is [batch, tokens so far]."""
    if mask is None:
        return hidden
    return hidden * mask[:, -hidden.shape[1] :, None].to(hidden.dtype)


def convolve(conv: nn.Conv1d, hidden: Tensor, packed: Packed | None, cache: Cache | None, layer_idx: int) -> Tensor:
    """Calls `conv` as a module, so that ZeRO-3 gathers its weights. It pads both ends by its width less one."""
    if packed is not None:
        return _convolve_apart(conv, hidden, packed)
    signal = hidden.mT
    if cache is not None:
        signal = cache.update_conv_state(signal, layer_idx, conv_kernel_size=conv.kernel_size[0])
    end = signal.shape[-1]
    return conv(signal)[..., end - hidden.shape[1] : end].mT.contiguous()


def _convolve_apart(conv: nn.Conv1d, hidden: Tensor, packed: Packed) -> Tensor:
    """Zeros before each example keep the convolution from reaching into the one before."""
    _, tokens, channels = hidden.shape
    gap = conv.kernel_size[0] - 1
    places = torch.arange(tokens, device=hidden.device) + gap * (~packed.continues[0]).cumsum(0)
    spread = hidden.new_zeros(tokens + gap * len(packed.lengths), channels).index_put_((places,), hidden[0])
    return conv(spread.T[None]).mT.index_select(1, places)
