"""compressed-tensors' packed int4, which llm-compressor writes and model cards call W4A16."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.models.quantization.published import (
    PublishedQuantization,
    StoredMatrices,
    StoredWeight,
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


class PublishedInt4(PublishedQuantization):
    """Each quantized layer, or expert, is stored as `weight_packed`, `weight_scale` and `weight_shape`."""

    format: Int4
    loading_config = "transformers.CompressedTensorsConfig(dequantize=True)"

    def __init__(self, settings: dict[str, Any], transformers_version: str) -> None:
        groups = list((settings.get("config_groups") or {}).values())
        formats = {_format_of(group, group.get("format") or settings.get("format")) for group in groups}
        if len(formats) != 1:
            raise unsupported(f"compressed-tensors in {len(formats)} schemes for its weights, rather than one")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise unsupported(f"compressed-tensors' {settings['sparsity_config']['format']}")
        if settings.get("transform_config"):
            raise unsupported("compressed-tensors' transforms (transform_config)")
        self.format = formats.pop()
        self._targets = [target for group in groups for target in group["targets"]]
        self._ignored = settings.get("ignore") or []

    def quantizes(self, module: str, is_experts: bool) -> bool:
        if is_experts:
            module += ".0.down_proj"  # the config speaks of each expert's own linear layers
        return _matches(module, self._targets) and not _matches(module, self._ignored)

    def take_weights(self, stored: dict[str, Reader]) -> list[StoredWeight]:
        weights = []
        for key in [key.removesuffix("_packed") for key in stored if key.endswith(".weight_packed")]:
            parts = ["packed", "scale", "shape"]
            if not self.format.symmetric:
                parts.append("zero_point")
            readers = {part: take_tensor(stored, f"{key}_{part}") for part in parts}
            weights.append(StoredWeight(key, self.format, partial(_read, readers)))
        return weights


def _format_of(group: dict[str, Any], storage: str | None) -> Int4:
    """Reads one of the config's `config_groups`."""
    weights = group.get("weights") or {}
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    if kind != "int4" or storage != "pack-quantized":
        raise unsupported(f"compressed-tensors' {kind} ({storage})")
    if group.get("input_activations") or group.get("output_activations"):
        raise unsupported("compressed-tensors' int4 and quantized activations")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise unsupported("compressed-tensors' int4 in reordered groups (actorder: group)")
    symmetric = weights.get("symmetric", True)
    if weights.get("strategy") == "channel":
        return Int4(None, symmetric)
    if weights.get("strategy") == "group":
        return Int4(int(weights["group_size"]), symmetric)
    raise unsupported(f"compressed-tensors' int4 and the strategy '{weights.get('strategy')}'")


def _matches(module: str, targets: list[str]) -> bool:
    """A target is a class, a module's name, or a regular expression after `re:`."""
    for target in targets:
        if target == "Linear" or without_wrapper(target) == without_wrapper(module):
            return True
        if target.startswith("re:") and re.match(target.removeprefix("re:"), module):
            return True
    return False


def _read(readers: dict[str, Reader]) -> StoredMatrices:
    shape = tuple(readers["shape"]().tolist())
    fields = [readers["packed"](), readers["scale"]().float()]
    if "zero_point" in readers:
        # Zero points are packed along the outputs, as [words, groups].
        words = readers["zero_point"]().mT.contiguous()
        zero_points = look_up_pairs(words.flatten().view(torch.uint8), _INTEGERS, torch.float32)
        fields.append(zero_points.view(*words.shape[:-1], -1)[..., : shape[-2]].mT.to(torch.int8))
    return StoredMatrices(shape, fields)
