"""FP8 with one scale for each block (DeepSeek-V3, Qwen3-FP8) or for each matrix (Mistral 3)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from orchestrator.models.quantization.published import (
    Layer,
    PublishedQuantization,
    SkippedModules,
    StoredMatrices,
    StoredWeight,
    is_skipped,
    not_as_configured,
    take_tensor,
    unsupported,
)
from orchestrator.models.quantization.weight import Field, Format, scale_groups
from orchestrator.models.weight_files import Reader

_SCALES = "_scale_inv"
"""The end of the scales' names. Despite it, weights are multiplied by them."""


@dataclass(frozen=True)
class FP8(Format):
    """One E4M3 float a weight, and fp32 scales. Blocks at the matrix's edges may be smaller."""

    name = "FP8"
    block: tuple[int, int] | None
    """The rows and columns that share a scale. With None, the whole matrix does."""

    def fields(self, rows: int, columns: int) -> list[Field]:
        height, width = self.block or (rows, columns)
        grid = (math.ceil(rows / height), math.ceil(columns / width))
        return [Field((rows, columns), torch.float8_e4m3fn), Field(grid, torch.float32)]

    def dequantize(self, fields: list[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        codes, scales = fields
        height, width = self.block or (rows, columns)
        scales_of_rows = scales.repeat_interleave(height, dim=1)[:, :rows]
        # bf16 and fp16 hold every FP8 value exactly, so only the product with the fp32 scale is rounded.
        return scale_groups(codes.to(dtype), scales_of_rows, width)


class _Settings(BaseModel):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    modules_to_not_convert: SkippedModules = None
    ignored_layers: SkippedModules = None
    """vLLM's name for `modules_to_not_convert`."""


class PublishedFP8(PublishedQuantization):
    """Linear layers and experts are quantized. Activations are not quantized here, so their scales are dropped."""

    loading_config = "transformers.FineGrainedFP8Config(dequantize=True)"

    def __init__(self, config: dict[str, Any], transformers_version: str) -> None:
        settings = _Settings.model_validate(config)
        if settings.fmt != "e4m3":
            raise unsupported(f"FP8 in the {settings.fmt} variant")
        if settings.expert_dtype != "fp8":
            raise unsupported(f"FP8 and experts in {settings.expert_dtype}")
        self.format = FP8(settings.weight_block_size)
        self._skipped = settings.modules_to_not_convert or settings.ignored_layers

    def quantizes(self, layer: Layer) -> bool:
        return not is_skipped(layer, self._skipped)

    def leaves_to_nf4(self, layer: Layer) -> bool:
        return True

    def take_weights(self, stored: dict[str, Reader]) -> list[StoredWeight]:
        for key in [key for key in stored if key.endswith(("activation_scale", ".input_scale"))]:
            del stored[key]
        weights = []
        for key in [key.removesuffix(_SCALES) for key in stored if key.endswith(_SCALES)]:
            read = partial(self._read, key, take_tensor(stored, key), stored.pop(key + _SCALES))
            weights.append(StoredWeight(key, self.format, read))
        return weights

    def _read(self, key: str, read_codes: Reader, read_scales: Reader) -> StoredMatrices:
        codes = read_codes()
        if codes.dim() < 2:
            raise not_as_configured(key, self.format)
        scales = read_scales()
        if scales.dtype == torch.uint8:  # with `scale_fmt: ue8m0`, they may be bare exponents
            scales = scales.view(torch.float8_e8m0fnu)
        return StoredMatrices(tuple(codes.shape), [codes, scales.float()])
