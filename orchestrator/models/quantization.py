"""Frozen linear layers in 4 bits (NF4), coded and decoded by bitsandbytes."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.models.bitsandbytes_import import import_bitsandbytes
from orchestrator.models.families.table import UNQUANTIZED_LAYERS
from orchestrator.spec.errors import JobError

BLOCK = 64
"""Weights that share one scale."""
CODED_AT_ONCE = 2**18
"""Weights: on the CPU, coding takes several fp32 copies of them."""

_CODE_BYTES, _SCALE_BYTES = BLOCK // 2, 4


class NF4Linear(nn.Module):
    """Its `weight` holds all codes and then all scales, viewed as the model's dtype.

    ZeRO thus shards, gathers and offloads it like any frozen parameter. bitsandbytes' own layer keeps its scales on
    every rank, and its backward pass holds on to each gathered weight.
    """

    W_q = None  # PEFT's DoRA calls `dequantize` on a layer that has this attribute

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self._transposed = isinstance(layer, Conv1D)
        self.full_shape = layer.weight.shape
        rows, columns = self.full_shape
        self.out_features, self.in_features = (columns, rows) if self._transposed else (rows, columns)
        self._blocks = math.ceil(layer.weight.numel() / BLOCK)
        elements = self._blocks * (_CODE_BYTES + _SCALE_BYTES) // layer.weight.dtype.itemsize
        self.weight = nn.Parameter(layer.weight.new_empty(elements), requires_grad=False)
        self.bias = layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return _DecodingProduct.apply(inputs, self)

    def pack(self, value: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The `weight` for an unquantized value, which is never on the device as a whole."""
        packed = torch.empty(self._blocks * (_CODE_BYTES + _SCALE_BYTES), dtype=torch.uint8, device=device)
        codes, scales = self._parts(packed)
        pieces = (value.T if self._transposed else value).reshape(-1).split(CODED_AT_ONCE)
        places = zip(codes.split(CODED_AT_ONCE // 2), scales.split(CODED_AT_ONCE // BLOCK), strict=True)
        for piece, (its_codes, its_scales) in zip(pieces, places, strict=True):
            blocks = functional.pad(piece.to(device, self.weight.dtype), (0, -len(piece) % BLOCK))
            kernels().quantize_4bit(blocks, its_scales, its_codes, blocksize=BLOCK, quant_type="nf4")
        return packed.view(self.weight.dtype)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """The value that `packed` stands for, in the shape of the original layer's weight."""
        matrix = self._matrix(packed)
        return matrix.T if self._transposed else matrix

    def dequantize(self) -> torch.Tensor:
        return self.unpack(self.weight)

    def matrix(self) -> torch.Tensor:
        """Outputs × inputs."""
        return self._matrix(self.weight)

    def _matrix(self, packed: torch.Tensor) -> torch.Tensor:
        codes, scales = self._parts(packed.detach().view(torch.uint8))
        state = kernels().QuantState(
            scales, (self._blocks, BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=packed.dtype
        )
        weights = kernels().dequantize_4bit(codes, state).view(-1)
        return weights[: self.out_features * self.in_features].view(self.out_features, self.in_features)

    def _parts(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = packed.split([self._blocks * _CODE_BYTES, self._blocks * _SCALE_BYTES])
        return codes.view(-1, 1), scales.view(torch.float32)


class _DecodingProduct(torch.autograd.Function):
    """Decodes the weight again for the backward pass, by when ZeRO-3 has gathered it anew."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, layer: NF4Linear) -> torch.Tensor:
        context.layer = layer
        return functional.linear(inputs, layer.matrix(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.matrix(), None


def quantize_layers(model: PreTrainedModel) -> None:
    """Swaps the frozen linear layers of a skeleton, except its head, for weightless 4-bit ones."""
    kernels()
    head = model.get_output_embeddings()
    for name, layer in list(model.named_modules()):
        # A subclass computes something of its own, such as a router's choice.
        short_name = name.removesuffix(".base_layer").rpartition(".")[2]
        is_plain = type(layer) in (nn.Linear, Conv1D) and short_name not in UNQUANTIZED_LAYERS
        if is_plain and layer is not head and not layer.weight.requires_grad:
            model.set_submodule(name, NF4Linear(layer))
    if not quantized_layers(model):
        raise JobError(f"model.quantization: {type(model).__name__} has no plain linear layers. Set it to none.")


def quantized_layers(model: nn.Module) -> dict[torch.Tensor, NF4Linear]:
    """Each under its packed weight."""
    return {layer.weight: layer for layer in model.modules() if isinstance(layer, NF4Linear)}


def quantized_share(model: nn.Module) -> float:
    quantized = quantized_layers(model)
    small = sum(layer.full_shape.numel() for layer in quantized.values())
    return small / (small + sum(weight.numel() for weight in model.parameters() if weight not in quantized))


def kernels() -> Any:
    try:
        return import_bitsandbytes()
    except ImportError as error:
        raise JobError(f"model.quantization: nf4 needs bitsandbytes ({error}). pip install bitsandbytes") from None
