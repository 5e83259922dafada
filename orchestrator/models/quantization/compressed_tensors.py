"""compressed-tensors' packed int4, which llm-compressor writes and model cards call W4A16."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel
from torch import Tensor

from orchestrator.models.quantization.published import (
    Layer,
    PublishedQuantization,
    StoredMatrices,
    StoredWeight,
    checked_pattern,
    not_as_configured,
    take_tensor,
    unsupported,
    without_wrapper,
)
from orchestrator.models.quantization.weight import Field, Format, look_up_pairs, scale_groups
from orchestrator.models.weight_files import Reader

_CODES_IN_A_WORD = 8
_INTEGERS = tuple(range(-8, 8))


@dataclass(frozen=True)
class Int4(Format):
    """Two integers a byte, in rows of whole 32-bit words. Each group has an fp32 scale, and maybe a zero point."""

    name = "compressed-tensors int4"
    group_size: int | None
    """The inputs that share a scale. With None, a whole row does."""
    symmetric: bool

    def fields(self, rows: int, columns: int) -> list[Field]:
        words = math.ceil(columns / _CODES_IN_A_WORD)
        groups = math.ceil(columns / (self.group_size or columns))
        fields = [Field((rows, words), torch.int32), Field((rows, groups), torch.float32)]
        if not self.symmetric:
            fields.append(Field((rows, groups), torch.int8))
        return fields

    def dequantize(self, fields: list[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        group_size = self.group_size or columns
        values = look_up_pairs(fields[0].view(torch.uint8), _INTEGERS, dtype)[..., :columns].contiguous()
        if not self.symmetric:
            values.sub_(fields[2].to(dtype).repeat_interleave(group_size, dim=-1)[..., :columns])
        return scale_groups(values, fields[1], group_size)


_Targets = list[Annotated[str, AfterValidator(checked_pattern)]]
"""Each is a class, a module's name, or a regular expression after `re:`."""


class _Weights(BaseModel):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    actorder: bool | str | None = None


class _Scheme(BaseModel):
    targets: _Targets
    format: str | None = None
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None


class _Settings(BaseModel):
    format: str | None = None
    config_groups: dict[str, _Scheme] = {}
    ignore: _Targets | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class PublishedInt4(PublishedQuantization):
    """Each quantized layer, or expert, is stored as `weight_packed`, `weight_scale` and `weight_shape`."""

    format: Int4
    loading_config = "transformers.CompressedTensorsConfig(dequantize=True)"

    def __init__(self, config: dict[str, Any], transformers_version: str) -> None:
        settings = _Settings.model_validate(config)
        sparsity = (settings.sparsity_config or {}).get("format", "dense")
        if sparsity != "dense":
            raise unsupported(f"compressed-tensors' {sparsity}")
        if settings.transform_config:
            raise unsupported("compressed-tensors' transforms (transform_config)")
        schemes = settings.config_groups.values()
        formats = {_format_of(scheme, scheme.format or settings.format) for scheme in schemes}
        if len(formats) != 1:
            raise unsupported(f"compressed-tensors in {len(formats)} schemes for its weights, rather than one")
        self.format = formats.pop()
        self._targets = [target for scheme in schemes for target in scheme.targets]
        self._ignored = settings.ignore or []

    def quantizes(self, layer: Layer) -> bool:
        if not layer.is_stored_as_linear:
            return False
        module = layer.name
        if layer.is_experts:
            module += ".0.down_proj"  # the config speaks of each expert's own linear layers
        return _matches(module, self._targets) and not _matches(module, self._ignored)

    def take_weights(self, stored: dict[str, Reader]) -> list[StoredWeight]:
        parts = ["packed", "scale", "shape"]
        if not self.format.symmetric:
            parts.append("zero_point")
        weights = []
        for key in [key.removesuffix("_packed") for key in stored if key.endswith(".weight_packed")]:
            readers = {part: take_tensor(stored, f"{key}_{part}") for part in parts}
            # Dequantized without its zero points, or its order of columns, a weight would be wrong.
            if f"{key}_zero_point" in stored or f"{key}_g_idx" in stored:
                raise not_as_configured(key, self.format)
            weights.append(StoredWeight(key, self.format, partial(self._read, key, readers)))
        return weights

    def _read(self, key: str, readers: dict[str, Reader]) -> StoredMatrices:
        shape = tuple(readers["shape"]().tolist())
        fields = [readers["packed"](), readers["scale"]().float()]
        if not self.format.symmetric:
            words = readers["zero_point"]()
            if words.dtype != torch.int32:
                raise not_as_configured(key, self.format)
            fields.append(_unpack_zero_points(words, rows=shape[-2]))
        return StoredMatrices(shape, fields)


def _format_of(scheme: _Scheme, storage: str | None) -> Int4:
    weights = scheme.weights
    if weights is None:
        raise unsupported("compressed-tensors' quantized activations")
    kind = f"{weights.type}{weights.num_bits}"
    if kind != "int4" or storage != "pack-quantized":
        raise unsupported(f"compressed-tensors' {kind} ({storage})")
    if scheme.input_activations or scheme.output_activations:
        raise unsupported("compressed-tensors' int4 and quantized activations")
    if weights.actorder not in (None, False, "weight", "static"):
        raise unsupported(f"compressed-tensors' int4 in reordered groups (actorder: {weights.actorder})")
    if weights.strategy == "channel":
        return Int4(None, weights.symmetric)
    if weights.strategy == "group" and weights.group_size and weights.group_size > 0:
        return Int4(weights.group_size, weights.symmetric)
    raise unsupported(f"compressed-tensors' int4 with strategy {weights.strategy} and group_size {weights.group_size}")


def _matches(module: str, targets: list[str]) -> bool:
    for target in targets:
        if target == "Linear" or without_wrapper(target) == without_wrapper(module):
            return True
        if target.startswith("re:") and re.match(target.removeprefix("re:"), module):
            return True
    return False


def _unpack_zero_points(words: Tensor, rows: int) -> Tensor:
    """They are packed along the outputs. Turns [words, groups] into [rows, groups]."""
    by_group = words.mT.contiguous()
    zero_points = look_up_pairs(by_group.flatten().view(torch.uint8), _INTEGERS, torch.float32)
    return zero_points.view(*by_group.shape[:-1], -1)[..., :rows].mT.to(torch.int8)
