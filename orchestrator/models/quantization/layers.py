"""Modules whose parameters are quantized weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from orchestrator.models.quantization.weight import QuantizedWeight


def quantize_parameter(module: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Replaces a parameter that has no values yet by its flat, frozen form, under the same name."""
    elements = weight.nbytes // weight.dtype.itemsize
    flat = torch.empty(elements, dtype=weight.dtype, device=getattr(module, name).device)
    setattr(module, name, nn.Parameter(flat, requires_grad=False))
    vars(module).setdefault("quantized", {})[name] = weight


def quantized_weight(module: nn.Module, name: str) -> QuantizedWeight | None:
    """Describes the module's parameter of that name, if it is quantized."""
    return vars(module).get("quantized", {}).get(name)


def quantized_weights(model: nn.Module) -> dict[Tensor, QuantizedWeight]:
    """Maps each of the model's flat parameters to its description."""
    return {
        parameter: weight
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if (weight := quantized_weight(module, name))
    }


class QuantizedLinear(nn.Module):
    """A frozen linear layer whose weight is dequantized for each product, and never kept."""

    W_q = None  # PEFT's DoRA calls `dequantize` on a layer that has this attribute
    quantized: dict[str, QuantizedWeight]

    def __init__(self, layer: nn.Linear | Conv1D, weight: QuantizedWeight) -> None:
        super().__init__()
        self.out_features = weight.out_features
        self.in_features = weight.in_features
        self.weight = layer.weight
        self.bias = layer.bias
        quantize_parameter(self, "weight", weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return _DequantizingProduct.apply(inputs, self)

    def matrix(self) -> Tensor:
        """Gives the weight as [outputs, inputs]."""
        return self.quantized["weight"].matrices(self.weight)[0]

    def dequantize(self) -> Tensor:
        """Gives the weight in the shape that the original layer has it in."""
        return self.quantized["weight"].unpack(self.weight)


class _DequantizingProduct(torch.autograd.Function):
    """Dequantizes the weight again for the backward pass, by when ZeRO-3 has gathered it anew."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return functional.linear(inputs, layer.matrix(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.matrix(), None
