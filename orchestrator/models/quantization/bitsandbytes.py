"""bitsandbytes' 4-bit formats, NF4 and FP4, through its own kernels."""

import json
import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional

from orchestrator.models.bitsandbytes_import import import_bitsandbytes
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
from orchestrator.models.quantization.weight import Field, Format
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError

BLOCK = 64
"""The number of weights that share one scale. Blocks run on across the ends of rows."""
QUANTIZED_AT_ONCE = 2**18
"""A number of weights. On the CPU, quantizing takes several fp32 copies of them."""

_STATE_KEY = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")


@dataclass(frozen=True)
class FourBit(Format):
    """Two codes a byte, and one fp32 scale a block: 4.5 bits a weight."""

    quant_type: str

    @property
    def name(self) -> str:
        return self.quant_type.upper()

    def fields(self, rows: int, columns: int) -> list[Field]:
        blocks = math.ceil(rows * columns / BLOCK)
        return [Field((blocks * BLOCK // 2,), torch.uint8), Field((blocks,), torch.float32)]

    def dequantize(self, fields: list[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        codes, scales = fields
        state = kernels().QuantState(
            scales.view(-1), (scales.numel(), BLOCK), blocksize=BLOCK, quant_type=self.quant_type, dtype=dtype
        )
        values = kernels().dequantize_4bit(codes.view(-1, 1), state).view(len(codes), -1)
        return values[:, : rows * columns].reshape(-1, rows, columns)

    def quantize(self, matrix: Tensor, fields: list[Tensor], dtype: torch.dtype) -> None:
        pieces = matrix.reshape(-1).split(QUANTIZED_AT_ONCE)
        all_codes = fields[0].view(-1, 1).split(QUANTIZED_AT_ONCE // 2)
        all_scales = fields[1].split(QUANTIZED_AT_ONCE // BLOCK)
        for piece, codes, scales in zip(pieces, all_codes, all_scales, strict=True):
            blocks = functional.pad(piece.to(codes.device, dtype), (0, -len(piece) % BLOCK))
            kernels().quantize_4bit(blocks, scales, codes, blocksize=BLOCK, quant_type=self.quant_type)


NF4 = FourBit("nf4")


class _Settings(BaseModel):
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    llm_int8_skip_modules: SkippedModules = None


class PublishedBitsAndBytes(PublishedQuantization):
    """A model that transformers saved after `load_in_4bit`, as Unsloth's uploads are."""

    format: FourBit

    def __init__(self, config: dict[str, Any], transformers_version: str) -> None:
        settings = _Settings.model_validate(config)
        if not settings.load_in_4bit:
            raise unsupported("bitsandbytes in 8 bits (LLM.int8)")
        if settings.bnb_4bit_quant_type not in ("nf4", "fp4"):
            raise unsupported(f"bitsandbytes' type {settings.bnb_4bit_quant_type!r}")
        self.format = FourBit(settings.bnb_4bit_quant_type)
        self._skipped = settings.llm_int8_skip_modules
        self._is_of_transformers_4 = transformers_version.startswith("4.")
        kernels()

    def quantizes(self, layer: Layer) -> bool:
        return self._was_linear(layer) and not is_skipped(layer, self._skipped)

    def leaves_to_nf4(self, layer: Layer) -> bool:
        if self.format != NF4:
            return super().leaves_to_nf4(layer)
        # The layers that an upload skips were chosen because quantizing them does harm.
        return not self._was_linear(layer) and not is_skipped(layer, self._skipped)

    def _was_linear(self, layer: Layer) -> bool:
        """bitsandbytes quantizes linear layers only, and no experts have been such since transformers 5."""
        if layer.is_experts:
            return layer.is_stored_as_linear and self._is_of_transformers_4
        return True

    def take_weights(self, stored: dict[str, Reader]) -> list[StoredWeight]:
        weights = []
        for match in filter(None, map(_STATE_KEY.fullmatch, list(stored))):
            key = match[1]
            state = json.loads(stored.pop(match[0])().numpy().tobytes())
            if state["quant_type"] != self.format.quant_type or state["blocksize"] % BLOCK:
                raise not_as_configured(key, self.format)
            stored.pop(f"{key}.quant_map", None)  # the kernels have both formats' values built in
            scales = take_tensor(stored, f"{key}.absmax")
            if "nested_blocksize" in state:
                table = take_tensor(stored, f"{key}.nested_quant_map")
                scales = partial(_nested_scales, state, scales, table, take_tensor(stored, f"{key}.nested_absmax"))
            weights.append(StoredWeight(key, self.format, partial(_read, state, take_tensor(stored, key), scales)))
        return weights


def _read(state: dict[str, Any], read_codes: Reader, read_scales: Reader) -> StoredMatrices:
    blocks = math.ceil(math.prod(state["shape"]) / BLOCK)
    codes = read_codes().reshape(-1).view(torch.uint8)  # `bnb_4bit_quant_storage` may name another dtype
    scales = read_scales().float().repeat_interleave(state["blocksize"] // BLOCK)[:blocks]
    return StoredMatrices(tuple(state["shape"]), [functional.pad(codes, (0, -len(codes) % (BLOCK // 2))), scales])


def _nested_scales(state: dict[str, Any], read_codes: Reader, read_table: Reader, read_scales: Reader) -> Tensor:
    """Undoes double quantization once, while loading. That costs 0.37 bits a weight, and saves work in each product."""
    codes = read_codes()
    scales = read_scales().repeat_interleave(state["nested_blocksize"])[: len(codes)]
    return read_table()[codes.int()] * scales + state["nested_offset"]


def kernels() -> Any:
    try:
        return import_bitsandbytes()
    except ImportError as error:
        raise JobError(f"weights in NF4 or FP4 need bitsandbytes ({error}). pip install bitsandbytes") from None
