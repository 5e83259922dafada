"""MXFP4, the format of gpt-oss's experts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from orchestrator.models.quantization.published import (
    Layer,
    PublishedQuantization,
    SkippedModules,
    StoredMatrices,
    StoredWeight,
    is_skipped,
    take_tensor,
)
from orchestrator.models.quantization.weight import Field, Format, look_up_pairs, scale_groups
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError

_BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1 = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
_FP32_MANTISSA_BITS = 23


@dataclass(frozen=True)
class MXFP4(Format):
    """Two E2M1 floats a byte, and one power of two for each 32 inputs: 4.25 bits a weight."""

    name = "MXFP4"

    def fields(self, rows: int, columns: int) -> list[Field]:
        if columns % _BLOCK:
            raise JobError(f"model.config: MXFP4 needs widths that are multiples of {_BLOCK}, and {columns} is not.")
        return [Field((rows, columns // 2), torch.uint8), Field((rows, columns // _BLOCK), torch.uint8)]

    def dequantize(self, fields: list[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        codes, exponents = fields
        scales = (exponents.int() << _FP32_MANTISSA_BITS).view(torch.float32)  # they have the bias of fp32's exponents
        return scale_groups(look_up_pairs(codes, _E2M1, dtype), scales.to(dtype), _BLOCK)


class _Settings(BaseModel):
    modules_to_not_convert: SkippedModules = None


class PublishedMXFP4(PublishedQuantization):
    """Only experts are quantized. Each layer's are stored together, as `…_blocks` and `…_scales`."""

    format = MXFP4()
    loading_config = "transformers.Mxfp4Config(dequantize=True)"

    def __init__(self, config: dict[str, Any], transformers_version: str) -> None:
        self._skipped = _Settings.model_validate(config).modules_to_not_convert

    def quantizes(self, layer: Layer) -> bool:
        return layer.is_experts and not is_skipped(layer, self._skipped)

    def leaves_to_nf4(self, layer: Layer) -> bool:
        return not self.quantizes(layer)

    def take_weights(self, stored: dict[str, Reader]) -> list[StoredWeight]:
        weights = []
        for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
            read = partial(_read, stored.pop(f"{key}_blocks"), take_tensor(stored, f"{key}_scales"))
            weights.append(StoredWeight(key, self.format, read))
        return weights


def _read(read_codes: Reader, read_exponents: Reader) -> StoredMatrices:
    exponents = read_exponents()  # [experts, outputs, blocks]
    return StoredMatrices((*exponents.shape[:-1], exponents.shape[-1] * _BLOCK), [read_codes(), exponents])
