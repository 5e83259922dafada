"""Norms and activations in fewer passes over memory than transformers writes them, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation

from orchestrator.models.families.table import RMS_NORMS, ZERO_CENTERED_NORMS
from orchestrator.models.kernel_api.kernel import is_of_transformers
from orchestrator.models.kernel_api.self_check import Comparison, Probe

Tensor = torch.Tensor


def is_rms_norm(module: nn.Module) -> bool:
    return is_of_transformers(module, RMS_NORMS)


def rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    return _RmsNorm.apply(inputs, norm.weight, norm.variance_epsilon)


def is_zero_centered_norm(module: nn.Module) -> bool:
    return is_of_transformers(module, ZERO_CENTERED_NORMS)


def zero_centered_norm(norm: Any, inputs: Tensor) -> Tensor:
    return _RmsNorm.apply(inputs, 1 + norm.weight.float(), norm.eps).to(inputs.dtype)


class _RmsNorm(torch.autograd.Function):
    """Computes in fp32, and keeps only its input and one number a token."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        size = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        factor = size.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(inputs, weight, factor)
        return (inputs * factor).to(weight.dtype).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, factor = context.saved_tensors
        width = inputs.shape[-1]
        scaled = gradient * factor
        products = (scaled * inputs).reshape(-1, width)
        along = (products @ weight.float()).view(factor.shape).mul_(factor).mul_(factor)
        d_inputs = scaled.mul_(weight).addcmul_(inputs, along, value=-1 / width).to(inputs.dtype)
        d_weight = products.sum(dim=0).to(weight.dtype) if context.needs_input_grad[1] else None
        return d_inputs, d_weight, None


def compare_rms_norm(forward: Callable[..., Tensor], probe: Probe) -> Comparison:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norm = probe.filled(lambda: LlamaRMSNorm(probe.width))
    return Comparison.of_forward(norm, forward, probe.random(1, probe.tokens, probe.width, seed=1))


def compare_zero_centered_norm(forward: Callable[..., Tensor], probe: Probe) -> Comparison:
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

    norm = probe.filled(lambda: Gemma2RMSNorm(probe.width))
    return Comparison.of_forward(norm, forward, probe.random(1, probe.tokens, probe.width, seed=1))


def is_tanh_gelu(module: nn.Module) -> bool:
    return type(module) is NewGELUActivation


def tanh_gelu(_module: nn.Module, inputs: Tensor) -> Tensor:
    return nn.functional.gelu(inputs, approximate="tanh")


def compare_gelu(probe: Probe) -> Comparison:
    return Comparison.of_forward(NewGELUActivation(), tanh_gelu, probe.random(probe.tokens, probe.width, seed=1))
