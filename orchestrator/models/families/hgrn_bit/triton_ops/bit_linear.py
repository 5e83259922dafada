"""HGRN-Bit's RMSNorm with the 8-bit quantization that follows it in one pass, and its ternary weights in another."""

from typing import Any

import torch
import triton
import triton.language as tl

from orchestrator.models.families.hgrn_bit.bit_layers import SMALLEST_SCALE

Tensor = torch.Tensor

_ROWS_OF_A_PROGRAM = 32  # in the backward pass, where each program writes one row of the weight's gradient
_WEIGHTS_OF_A_PROGRAM = 2048
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def _round_half_to_even(values):
    """As `torch.round` does. Triton has that only in each vendor's own library."""
    rounded = tl.floor(values + 0.5)
    is_odd_tie = (rounded - values == 0.5) & (rounded != 2.0 * tl.floor(0.5 * rounded))
    return tl.where(is_odd_tie, rounded - 1.0, rounded)


@triton.jit
def norm_kernel(
    inputs_ptr, weight_ptr, outputs_ptr, factors_ptr, codes_ptr, scales_ptr, width, eps,
    quantize: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    offsets, inside = row * width + columns, columns < width
    inputs = tl.load(inputs_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(inputs * inputs) / width + eps)
    tl.store(factors_ptr + row, factor)
    outputs = inputs * factor * tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    if quantize:
        # The model is defined by quantizing what the norm gives in the model's own dtype.
        outputs = outputs.to(outputs_ptr.dtype.element_ty).to(tl.float32)
        scale = 127.0 / tl.maximum(tl.max(tl.abs(outputs)), _SMALLEST_SCALE)
        codes = _round_half_to_even(outputs * scale)
        tl.store(codes_ptr + offsets, codes.to(tl.int8), mask=inside)
        tl.store(scales_ptr + row, scale)
        outputs = codes / scale
    tl.store(outputs_ptr + offsets, outputs, mask=inside)


@triton.jit
def norm_backward_kernel(
    inputs_ptr, weight_ptr, factors_ptr, d_outputs_ptr, d_inputs_ptr, d_weight_ptr, rows, width,
    rows_of_a_program: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    inside = columns < width
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    d_weight = tl.zeros([block], tl.float32)
    first = program * rows_of_a_program
    for row in range(first, tl.minimum(first + rows_of_a_program, rows)):
        offsets, factor = row * width + columns, tl.load(factors_ptr + row)
        unit = tl.load(inputs_ptr + offsets, mask=inside, other=0.0).to(tl.float32) * factor
        d_outputs = tl.load(d_outputs_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        d_weight += d_outputs * unit
        d_unit = d_outputs * weight
        tl.store(d_inputs_ptr + offsets, (d_unit - unit * (tl.sum(d_unit * unit) / width)) * factor, mask=inside)
    tl.store(d_weight_ptr + program * width + columns, d_weight, mask=inside)


@triton.jit
def ternary_kernel(weight_ptr, mean_ptr, outputs_ptr, count, block: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    scale = 1.0 / tl.maximum(tl.load(mean_ptr), _SMALLEST_SCALE)
    scaled = tl.load(weight_ptr + offsets, mask=offsets < count, other=0.0).to(tl.float32) * scale
    codes = tl.where(scaled > 0.5, 1.0, tl.where(scaled < -0.5, -1.0, 0.0))
    tl.store(outputs_ptr + offsets, codes / scale, mask=offsets < count)


def _for_rows_of(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"block": block, "num_warps": min(16, max(1, block // 512))}


@torch.library.custom_op("orchestrator::bit_norm", mutates_args=["results"])
def _norm(inputs: Tensor, weight: Tensor, eps: float, results: list[Tensor]) -> None:
    """`results` are the outputs and each row's factor, and to quantize also the codes and each row's scale."""
    outputs, factors, *quantized = results
    codes, scales = quantized or (None, None)
    width = len(weight)
    norm_kernel[(factors.numel(),)](
        inputs, weight, outputs, factors, codes, scales, width, eps, bool(quantized), **_for_rows_of(width)
    )


@torch.library.custom_op("orchestrator::bit_norm_backward", mutates_args=["d_inputs", "d_weight"])
def _norm_backward(saved: list[Tensor], d_outputs: Tensor, d_inputs: Tensor, d_weight: Tensor) -> None:
    (programs, width), rows = d_weight.shape, saved[2].numel()
    norm_backward_kernel[(programs,)](
        *saved, d_outputs, d_inputs, d_weight, rows, width, _ROWS_OF_A_PROGRAM, **_for_rows_of(width)
    )


@torch.library.custom_op("orchestrator::ternary", mutates_args=["outputs"])
def _ternary(weight: Tensor, mean: Tensor, outputs: Tensor) -> None:
    count = weight.numel()
    ternary_kernel[(triton.cdiv(count, _WEIGHTS_OF_A_PROGRAM),)](weight, mean, outputs, count, _WEIGHTS_OF_A_PROGRAM)


def ternary(weight: Tensor) -> Tensor:
    """Rounds each weight to 0, or to plus or minus the mean size of all."""
    mean = weight.abs().mean(dtype=torch.float32)
    outputs = weight.new_empty(weight.shape)
    _ternary(weight.contiguous(), mean, outputs)
    return outputs


class _Norm(torch.autograd.Function):
    """Gradients pass straight through the quantization."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, eps: float, quantize: bool) -> tuple[Tensor, ...]:
        outputs, factors = inputs.new_empty(inputs.shape), inputs.new_empty(*inputs.shape[:-1], 1, dtype=torch.float32)
        quantized = []
        if quantize:
            quantized = [inputs.new_empty(inputs.shape, dtype=torch.int8), factors.new_empty(factors.shape)]
        _norm(inputs, weight, eps, [outputs, factors, *quantized])
        context.save_for_backward(inputs, weight, factors)
        context.mark_non_differentiable(*quantized)
        context.set_materialize_grads(False)
        return outputs, *quantized

    @staticmethod
    def backward(context: Any, d_outputs: Tensor, *_: None) -> tuple[Tensor, Tensor, None, None]:
        inputs, weight, factors = saved = context.saved_tensors
        d_inputs = inputs.new_empty(inputs.shape)
        d_weight = factors.new_empty(triton.cdiv(factors.numel(), _ROWS_OF_A_PROGRAM), len(weight))
        _norm_backward(list(saved), d_outputs.contiguous(), d_inputs, d_weight)
        return d_inputs, d_weight.sum(dim=0).to(weight.dtype), None, None


def norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension."""
    return _Norm.apply(inputs.contiguous(), weight, eps, False)[0]


def quantized_norm(inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the norm's outputs rounded to 8 bits, their int8 codes, and what each row's codes are divided by."""
    return _Norm.apply(inputs.contiguous(), weight, eps, True)


class TernaryProduct(torch.autograd.Function):
    """Multiplies the results of `quantized_norm` by ternary weights. It keeps the codes, at one byte an element."""

    @staticmethod
    def forward(context: Any, rounded: Tensor, codes: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
        if context.needs_input_grad[3]:
            context.save_for_backward(weight, codes, scales)
        else:
            context.save_for_backward(weight)
        return rounded @ ternary(weight).T

    @staticmethod
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        weight, *quantized = context.saved_tensors
        d_weight = None
        if quantized:
            codes, scales = quantized
            rounded = torch.div(codes, scales, out=d_outputs.new_empty(codes.shape))
            d_weight = d_outputs.flatten(0, -2).T @ rounded.flatten(0, -2)
            del rounded
        return d_outputs @ ternary(weight), None, None, d_weight
