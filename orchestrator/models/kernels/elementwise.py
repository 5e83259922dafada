"""Norms and activations in fewer passes over memory than transformers writes them, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation

from orchestrator.models.families.table import RMS_NORMS
from orchestrator.models.kernel_api.self_check import Comparison, Probe

Tensor = torch.Tensor


def is_of_transformers(module: nn.Module, names: set[str]) -> bool:
    """A model's own code may use the same names for something else."""
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.models.")


def is_rms_norm(module: nn.Module) -> bool:
    return is_of_transformers(module, RMS_NORMS)


def rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    return _RmsNorm.apply(inputs, norm.weight, norm.variance_epsilon)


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
        scaled, width = gradient * factor, inputs.shape[-1]
        products = (scaled * inputs).reshape(-1, width)
        along = (products @ weight.float()).view(factor.shape).mul_(factor).mul_(factor)
        of_inputs = scaled.mul_(weight).addcmul_(inputs, along, value=-1 / width).to(inputs.dtype)
        return of_inputs, products.sum(dim=0).to(weight.dtype) if context.needs_input_grad[1] else None, None


def compare_rms_norm(forward: Callable[..., Tensor], probe: Probe) -> Comparison:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norm = probe.filled(lambda: LlamaRMSNorm(probe.width))
    return Comparison.of_forward(norm, forward, probe.random(1, probe.tokens, probe.width, seed=1))


def is_tanh_gelu(module: nn.Module) -> bool:
    return type(module) is NewGELUActivation


def tanh_gelu(_module: nn.Module, inputs: Tensor) -> Tensor:
    return nn.functional.gelu(inputs, approximate="tanh")


def compare_gelu(probe: Probe) -> Comparison:
    return Comparison.of_forward(NewGELUActivation(), tanh_gelu, probe.random(probe.tokens, probe.width, seed=1))
