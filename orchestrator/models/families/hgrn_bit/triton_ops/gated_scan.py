"""HGRN's scan, h[t] = gates[t] * h[t - 1] + inputs[t]. A program scans a block of features, a tile at a time."""

from typing import Any

import torch
import triton
import triton.language as tl

Tensor = torch.Tensor

TILE_TOKENS = 32
_FEATURES = 32


@triton.jit
def _compose(first_gate, first_value, second_gate, second_value):
    return first_gate * second_gate, first_value * second_gate + second_value


@triton.jit
def _scan_tile(gates, values, state, tile_tokens: tl.constexpr):
    """Gives the state after each row, and that after the last."""
    gates, values = tl.associative_scan((gates, values), 0, _compose)
    states = gates * state[None, :] + values
    is_last = (tl.arange(0, tile_tokens) == tile_tokens - 1)[:, None]
    return states, tl.sum(tl.where(is_last, states, 0.0), axis=0)


@triton.jit
def _continues(continues_ptr, tokens, mask):
    return (tl.load(continues_ptr + tokens, mask=mask, other=0) != 0)[:, None]


@triton.jit
def forward_kernel(
    gates_ptr, inputs_ptr, continues_ptr, states_ptr, length, features, tile_tokens: tl.constexpr, block: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * length
    columns = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    state = tl.zeros([block], tl.float32)
    for start in range(0, length, tile_tokens):
        times = start + tl.arange(0, tile_tokens)
        offsets = (first + times)[:, None] * features + columns
        inside = (times < length)[:, None] & (columns < features)
        continues = _continues(continues_ptr, first + times, times < length)
        gates = tl.load(gates_ptr + offsets, mask=inside & continues, other=0.0).to(tl.float32)
        inputs = tl.load(inputs_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        states, state = _scan_tile(gates, inputs, state, tile_tokens)
        tl.store(states_ptr + offsets, states, mask=inside)


@triton.jit
def backward_kernel(
    gates_ptr, states_ptr, continues_ptr, d_states_ptr, d_gates_ptr, d_inputs_ptr, length, features,
    tile_tokens: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """The same scan from the last token to the first, with each token's gate taken from the token after it."""
    first = tl.program_id(0).to(tl.int64) * length
    columns = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    later = tl.zeros([block], tl.float32)
    for start in range(0, length, tile_tokens):
        times = length - 1 - start - tl.arange(0, tile_tokens)
        offsets = (first + times)[:, None] * features + columns
        inside = (times >= 0)[:, None] & (columns < features)
        is_continued = _continues(continues_ptr, first + times + 1, (times >= 0) & (times + 1 < length))
        gates = tl.load(gates_ptr + offsets + features, mask=inside & is_continued, other=0.0).to(tl.float32)
        d_states = tl.load(d_states_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        d_inputs, later = _scan_tile(gates, d_states, later, tile_tokens)
        continues = _continues(continues_ptr, first + times, times > 0)
        before = tl.load(states_ptr + offsets - features, mask=inside & continues, other=0.0)
        tl.store(d_inputs_ptr + offsets, d_inputs, mask=inside)
        tl.store(d_gates_ptr + offsets, d_inputs * before, mask=inside)


def _launch(kernel: Any, *tensors: Tensor) -> None:
    batch, length, features = tensors[0].shape
    kernel[batch, triton.cdiv(features, _FEATURES)](*tensors, length, features, TILE_TOKENS, _FEATURES)


@torch.library.custom_op("orchestrator::gated_scan", mutates_args=["states"])
def _forward(gates: Tensor, inputs: Tensor, continues: Tensor, states: Tensor) -> None:
    _launch(forward_kernel, gates, inputs, continues, states)


@torch.library.custom_op("orchestrator::gated_scan_backward", mutates_args=["d_gates", "d_inputs"])
def _backward(saved: list[Tensor], d_states: Tensor, d_gates: Tensor, d_inputs: Tensor) -> None:
    _launch(backward_kernel, *saved, d_states, d_gates, d_inputs)


class _GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: Tensor, inputs: Tensor, continues: Tensor) -> Tensor:
        states = gates.new_empty(gates.shape, dtype=torch.float32)
        _forward(gates, inputs, continues, states)
        context.save_for_backward(gates, states, continues)
        return states

    @staticmethod
    def backward(context: Any, d_states: Tensor) -> tuple[Tensor, Tensor, None]:
        d_gates, d_inputs = d_states.new_empty(d_states.shape), d_states.new_empty(d_states.shape)
        _backward(list(context.saved_tensors), d_states.contiguous(), d_gates, d_inputs)
        return d_gates, d_inputs, None


def gated_scan(gates: Tensor, inputs: Tensor, continues: Tensor | None = None) -> Tensor:
    """Gives every h[t], in fp32.

    Shapes are [batch, length, features]. `continues` is [batch, length], and false where the state starts anew.
    """
    if continues is None:
        continues = gates.new_ones(gates.shape[:2], dtype=torch.bool)
    return _GatedScan.apply(gates.contiguous(), inputs.contiguous(), continues.contiguous())
