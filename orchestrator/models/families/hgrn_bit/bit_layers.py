"""BitLinear and the gated scan. For the backward pass each keeps little, and computes the rest again."""

from typing import Any

import torch
from torch import nn

from orchestrator.models.families.recurrence import carry_, chunks, time_first

BIT_NORM_EPS = 1e-6  # whatever the config says
SMALLEST_SCALE = 1e-5
_TOKENS_IN_A_CHUNK = 1024

Tensor = torch.Tensor


class RMSNorm(nn.Module):
    def __init__(self, features: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, inputs: Tensor) -> Tensor:
        return normalised(inputs, self.weight, self.eps)


def normalised(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _Normalise.apply(inputs, weight, eps)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = inputs.float()
        scale = (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
        context.save_for_backward(inputs, weight, scale)
        return (wide * scale).mul_(weight).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scale = context.saved_tensors
        unit = inputs * scale
        d_weight = None
        if context.needs_input_grad[1]:
            d_weight = (gradient * unit).flatten(0, -2).sum(dim=0).to(weight.dtype)
        d_unit = gradient.float() * weight
        d_inputs = d_unit.addcmul_(unit, (d_unit * unit).mean(dim=-1, keepdim=True), value=-1).mul_(scale)
        return d_inputs.to(inputs.dtype), d_weight, None


def in_8_bits(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes each token. Gives the integers, and the scale that they are to be divided by."""
    scale = 127 / inputs.abs().amax(dim=-1, keepdim=True).float().clamp(min=SMALLEST_SCALE)
    return (inputs * scale).round_().clamp_(-128, 127).to(torch.int8), scale


def ternary(weight: Tensor) -> Tensor:
    scale = 1 / weight.abs().mean(dtype=torch.float32).clamp(min=SMALLEST_SCALE)
    return (weight.float() * scale).round_().clamp_(-1, 1).div_(scale).to(weight.dtype)


class BitLinear(nn.Linear):
    """Normalised inputs in 8 bits, times weights of three values. Gradients pass straight through both roundings."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.norm = RMSNorm(in_features, BIT_NORM_EPS)

    def forward(self, inputs: Tensor) -> Tensor:
        return _BitProduct.apply(self.norm(inputs), self.weight)

    @staticmethod
    def operands(inputs: Tensor, weight: Tensor, norm_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the two matrices whose plain product is its output, for the chunked loss."""
        return _Rounded.apply(normalised(inputs, norm_weight, BIT_NORM_EPS), weight)


class _BitProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        quantized, scale = in_8_bits(inputs)
        if context.needs_input_grad[1]:
            context.save_for_backward(weight, quantized, scale)
        else:
            context.save_for_backward(weight, None, None)
        return (quantized / scale).to(inputs.dtype) @ ternary(weight).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, quantized, scale = context.saved_tensors
        d_weight = None
        if quantized is not None:
            d_weight = gradient.flatten(0, -2).T @ (quantized / scale).to(weight.dtype).flatten(0, -2)
        return gradient @ ternary(weight), d_weight


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rounded_inputs = torch.div(*in_8_bits(inputs)).to(inputs.dtype)
        rounded_weight = ternary(weight)
        if not context.needs_input_grad[1]:
            context.mark_non_differentiable(rounded_weight)
        context.set_materialize_grads(False)
        return rounded_inputs, rounded_weight

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


class GatedScan(nn.Module):
    def forward(
        self, gates: Tensor, inputs: Tensor, state: Tensor | None = None, continues: Tensor | None = None
    ) -> Tensor:
        """Gives every h[t] = gates[t] * h[t - 1] + inputs[t], in fp32.

        Shapes are [batch, length, features]. `continues` is [batch, length], and false where the state starts anew.
        """
        if continues is not None:
            gates = gates * continues[..., None]
        if state is None:
            state = gates.new_zeros(gates[:, 0].shape)
        return _GatedScan.apply(gates, inputs, state)


class _GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: Tensor, inputs: Tensor, start: Tensor) -> Tensor:
        states = gates.new_empty(gates.shape)
        state = start
        for chunk in chunks(gates.shape[1], _TOKENS_IN_A_CHUNK):
            links, values = time_first(gates, chunk), time_first(inputs, chunk).clone()
            values[0].addcmul_(links[0], state)
            carry_(links[1:], values, False)
            states[:, chunk] = values.transpose(0, 1)
            state = values[-1]
        context.save_for_backward(gates, states, start)
        return states

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gates, states, start = context.saved_tensors
        d_inputs = torch.empty_like(states)
        d_later = torch.zeros_like(start)
        for chunk in reversed(chunks(gates.shape[1], _TOKENS_IN_A_CHUNK)):
            links, values = time_first(gates, chunk), time_first(gradient, chunk).clone()
            values[-1] += d_later
            carry_(links[1:], values, True)
            d_inputs[:, chunk] = values.transpose(0, 1)
            d_later = links[0] * values[0]
        return torch.cat([start[:, None], states[:, :-1]], dim=1).mul_(d_inputs), d_inputs, None
