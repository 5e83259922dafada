"""A LoRA layer whose two products are summed in place, forward and backward."""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from orchestrator.models.adapter_names import NAME
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernels.products import product
from orchestrator.models.quantization.layers import QuantizedLinear

Tensor = torch.Tensor


def is_plain_lora(module: Any) -> bool:
    return (
        type(module) is lora.Linear
        and type(module.base_layer) in (nn.Linear, Conv1D, QuantizedLinear)
        and not module.lora_variant
    )


def fused_lora(layer: lora.Linear, inputs: Tensor) -> Tensor:
    """It calls none of the layer's modules, so ZeRO-3 would not gather their weights."""
    down, up, dropout = layer.lora_A[NAME].weight, layer.lora_B[NAME].weight, layer.lora_dropout[NAME]
    rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = _Product.apply(rows, down, up, layer.scaling[NAME], rate, layer.base_layer)
    return outputs.view(*inputs.shape[:-1], -1)


def _matrix(base: Any) -> Tensor:
    """Gives the frozen weight as [outputs, inputs]."""
    if isinstance(base, QuantizedLinear):
        return base.matrix()
    return base.weight.T if isinstance(base, Conv1D) else base.weight


class _Product(torch.autograd.Function):
    """Under dropout it keeps the mask and the inputs, which neighbouring layers share, and not a dropped copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, down: Tensor, up: Tensor, scale: float, rate: float, base: Any) -> Tensor:
        dropped, kept = torch.native_dropout(inputs, rate, True) if rate else (inputs, None)
        low = (dropped @ down.T).mul_(scale)
        del dropped
        context.save_for_backward(inputs, kept, low, down, up)
        context.scale, context.base = scale / (1 - rate), base
        return product(inputs, _matrix(base), base.bias).addmm_(low, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, kept, low, down, up = context.saved_tensors
        of_low = (gradient @ up).mul_(context.scale)
        of_down = of_low.T @ (inputs if kept is None else _masked(inputs, kept))
        of_inputs = None
        if context.needs_input_grad[0] and kept is None:
            of_inputs = product(gradient, _matrix(context.base).T).addmm_(of_low, down)
        elif context.needs_input_grad[0]:
            of_inputs = _masked(of_low @ down, kept).addmm_(gradient, _matrix(context.base))
        return of_inputs, of_down, gradient.T @ low, None, None, None


def _masked(tensor: Tensor, kept: Tensor) -> Tensor:
    """On a GPU, a product with a tensor of truth values is not vectorized, and would take a tenth of the step."""
    return torch.ops.aten.native_dropout_backward(tensor, kept, 1.0)


def compare_lora(probe: Probe) -> Comparison:
    def build() -> nn.Module:
        config = LoraConfig(r=16, lora_alpha=32, target_modules=["0"])
        return inject_adapter_in_model(config, nn.Sequential(nn.Linear(probe.width, probe.width)), NAME)[0]

    return Comparison.of_forward(probe.filled(build), fused_lora, probe.random(probe.tokens, probe.width, seed=1))
