"""The kernels that a GPU would choose, where they keep other tensors than the CPU's do."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from orchestrator.models.kernel_api.features import CPU, Capabilities, Feature
from orchestrator.models.kernels.flash import WIDEST_FLASH_HEAD
from orchestrator.models.kernels.table import FEATURES
from orchestrator.spec.hardware import Device

aten = torch.ops.aten

KernelTier = Literal["cpu", "unfused", "efficient", "triton", "flash"]
"""The CPU's own kernels, or what a GPU has: plain attention, memory-efficient attention, also Triton, also flash."""


def kernel_tier_of(device: Device) -> KernelTier:
    if device.kind == "cpu":
        return "cpu"
    if device.bf16:  # flash attention came with the same generation of cards
        return "flash"
    if device.kind != "cuda":
        return "unfused"
    return "triton" if device.fp16 and "P100" not in device.name else "efficient"  # Pascal's one card with fast fp16


def expected_features(tier: KernelTier, is_half: bool, insists_on_optional: bool) -> list[Feature]:
    """Gives what the workers will find, if they have the libraries that this machine has."""
    if tier == "cpu":
        return [CPU]
    card = Capabilities(
        is_gpu=True, runs_triton=tier in ("triton", "flash"), has_flash_attention=tier == "flash" and is_half
    )
    return [
        feature
        for feature in FEATURES.values()
        if feature.is_present(card) or (insists_on_optional and feature.optional_package)
    ]


class GpuKernels(TorchFunctionMode):
    """Only the shape rules of these kernels run, so no GPU is needed."""

    def __init__(self, tier: KernelTier, repeats_keys: bool) -> None:
        """`repeats_keys` says that the model has our attention, which repeats GQA's keys without flash attention."""
        super().__init__()
        self._tier = tier
        self._repeats_keys = repeats_keys

    def __torch_function__(
        self, function: Callable, types: Any, arguments: Sequence[Any] = (), options: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.autograd.backward:
            with self:  # recomputed layers need the same kernels
                return _backward(*arguments, **(options or {}))
        if function is functional.scaled_dot_product_attention:
            function = self._attention
        elif function is functional.dropout:
            function = _dropout
        return function(*arguments, **(options or {}))

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Chooses as a GPU would. `query` is [batch, heads, tokens, width]; `key` and `value` may have fewer heads."""
        width = query.shape[-1]
        suits_flash = attn_mask is None and query.element_size() == 2 and width == value.shape[-1] <= WIDEST_FLASH_HEAD
        if self._tier == "flash" and suits_flash:
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if enable_gqa and self._repeats_keys and not (self._tier == "flash" and query.element_size() == 2):
            repeats = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(repeats, dim=1)
            value = value.repeat_interleave(repeats, dim=1)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        # The efficient kernel takes neither GQA nor rows that do not fill its 16-byte loads.
        if self._tier == "unfused" or key.shape[1] != query.shape[1] or width * query.element_size() % 16:
            return aten._scaled_dot_product_attention_math(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )[0]
        bias = None if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, torch.is_grad_enabled(), dropout_p, is_causal, scale=scale
        )[0]


def _backward(results: Sequence[torch.Tensor], **_defaults: Any) -> None:
    """Calls autograd's engine itself. `torch.autograd.backward` would only hand the call back to the active mode."""
    gradients = tuple(torch.ones_like(result) for result in results)
    torch.autograd.Variable._execution_engine.run_backward(
        tuple(results), gradients, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def _aligned(mask: torch.Tensor) -> torch.Tensor:
    length = mask.shape[-1]
    return functional.pad(mask, (0, -length % 8))[..., :length] if length % 8 else mask


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """A GPU keeps its mask in one byte an element."""
    return aten.native_dropout(input, p, True)[0] if training and p else input
