"""Mamba's selective scan:

    h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * x[t] * B[t]        y[t] = h[t] · C[t]

A program takes one chunk of tokens and one block of channels, and holds their state in registers. All chunks run side
by side, twice: first from an empty state, to learn what each passes on, and then from their true starts.

The backward pass stores no state of a single token either. With g[t] the gradient of h[t] and a[t] the decay, the
gradient of log a[t] is g[t] * a[t] * h[t - 1]. From one token to the next it changes by

    dy[t] * C[t] * (a[t] * h[t - 1])  -  (a[t + 1] * g[t + 1]) * dt[t] * x[t] * B[t]

The first term needs only h, and the second only g. So one sweep forward sums the first, and one sweep back the second.

The gradient of A would multiply the rounding errors of that difference by all the dt of a chunk. It comes from the
derivative of h by A instead, which the sweep forward carries along: u[t] = a[t] * (u[t - 1] + dt[t] * h[t - 1]).
"""

from typing import Any

import torch
import triton
import triton.language as tl

Tensor = torch.Tensor

CHUNK_TOKENS = 64
_CHANNELS = 32  # with one warp a program, sums over channels or states need no shared memory
_CARRIED = 256
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _place(length, channels, states, chunk_tokens: tl.constexpr, block: tl.constexpr, padded_states: tl.constexpr):
    """Gives this program's first token and its count, its channels and states, and its tile's offsets and mask."""
    chunks = tl.cdiv(length, chunk_tokens)
    number = tl.program_id(0).to(tl.int64)
    start = number % chunks * chunk_tokens
    d = tl.program_id(1) * block + tl.arange(0, block)
    n = tl.arange(0, padded_states)
    tile = n[:, None] * channels + d[None, :]
    in_tile = (n < states)[:, None] & (d < channels)[None, :]
    count = tl.minimum(chunk_tokens, length - start).to(tl.int32)
    return number // chunks * length + start, count, d, n, tile, in_tile


@triton.jit
def _row(pointer, token, width, columns):
    return tl.load(pointer + token * width + columns, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit
def _decay(dt, a_log2, continues, token):
    """It is zero at the first token of a packed example."""
    restart = tl.where(tl.load(continues + token) != 0, 0.0, float("-inf"))
    return tl.exp2(dt[None, :] * a_log2 + restart)


@triton.jit
def forward_kernel(
    x_ptr, dt_ptr, a_ptr, b_ptr, c_ptr, continues, carried_ptr, decays_ptr, y_ptr, length, channels, states,
    summarize: tl.constexpr, chunk_tokens: tl.constexpr, block: tl.constexpr, padded_states: tl.constexpr,
):  # fmt: skip
    first, count, d, n, tile, in_tile = _place(length, channels, states, chunk_tokens, block, padded_states)
    own = tl.program_id(0).to(tl.int64) * states * channels + tile
    a_log2 = tl.load(a_ptr + tile, mask=in_tile, other=0.0) * _LOG2_E
    decayed = tl.full([padded_states, block], 1.0, tl.float32)
    h = tl.zeros([padded_states, block], tl.float32)
    if not summarize:
        h = tl.load(carried_ptr + own, mask=in_tile, other=0.0)
    for index in range(count):
        token = first + index
        x, dt = _row(x_ptr, token, channels, d), _row(dt_ptr, token, channels, d)
        decay = _decay(dt, a_log2, continues, token)
        h = decay * h + (dt * x)[None, :] * _row(b_ptr, token, states, n)[:, None]
        if summarize:
            decayed *= decay
        else:
            y = tl.sum(h * _row(c_ptr, token, states, n)[:, None], axis=0)
            tl.store(y_ptr + token * channels + d, y, mask=d < channels)
    if summarize:
        tl.store(carried_ptr + own, h, mask=in_tile)
        tl.store(decays_ptr + own, decayed, mask=in_tile)


@triton.jit
def carry_kernel(carried_ptr, decays_ptr, chunks, width, reverse: tl.constexpr, block: tl.constexpr):
    """Replaces what each chunk adds by what reaches it from all chunks before, or in reverse from all after."""
    columns = tl.program_id(1) * block + tl.arange(0, block)
    reached = tl.zeros([block], tl.float32)
    for index in range(chunks):
        chunk = tl.program_id(0).to(tl.int64) * chunks + (chunks - 1 - index if reverse else index)
        added, decayed = _row(carried_ptr, chunk, width, columns), _row(decays_ptr, chunk, width, columns)
        tl.store(carried_ptr + chunk * width + columns, reached, mask=columns < width)
        reached = decayed * reached + added


@triton.jit
def state_sweep_kernel(
    x_ptr, dt_ptr, a_ptr, b_ptr, c_ptr, continues, starts_ptr, dy_ptr,
    carried_ptr, decays_ptr, terms_ptr, u_ptr, da_ptr, dc_ptr, length, channels, states,
    chunk_tokens: tl.constexpr, block: tl.constexpr, padded_states: tl.constexpr,
):  # fmt: skip
    """All of the backward pass that needs h, and what each chunk adds to the gradient of the state before it."""
    first, count, d, n, tile, in_tile = _place(length, channels, states, chunk_tokens, block, padded_states)
    own = tl.program_id(0).to(tl.int64) * states * channels + tile
    a_log2 = tl.load(a_ptr + tile, mask=in_tile, other=0.0) * _LOG2_E
    h = tl.load(starts_ptr + own, mask=in_tile, other=0.0)
    decayed = tl.full([padded_states, block], 1.0, tl.float32)
    carried = tl.zeros([padded_states, block], tl.float32)
    da = tl.zeros([padded_states, block], tl.float32)
    u = tl.zeros([padded_states, block], tl.float32)
    for index in range(count):
        token = first + index
        x, dt = _row(x_ptr, token, channels, d), _row(dt_ptr, token, channels, d)
        dy = _row(dy_ptr, token, channels, d)
        decay = _decay(dt, a_log2, continues, token)
        read = dy[None, :] * _row(c_ptr, token, states, n)[:, None]
        decayed *= decay
        carried += decayed * read
        h *= decay
        u = decay * u + dt[None, :] * h
        da += read * u
        tl.store(terms_ptr + token * channels + d, tl.sum(read * h * a_log2, axis=0), mask=d < channels)
        h += (dt * x)[None, :] * _row(b_ptr, token, states, n)[:, None]
        part = (token * tl.num_programs(1) + tl.program_id(1)) * states + n
        tl.store(dc_ptr + part, tl.sum(h * dy[None, :], axis=1), mask=n < states)
    tl.store(carried_ptr + own, carried, mask=in_tile)
    tl.store(decays_ptr + own, decayed, mask=in_tile)
    tl.store(u_ptr + own, u, mask=in_tile)
    tl.store(da_ptr + own, da, mask=in_tile)


@triton.jit
def gradient_sweep_kernel(
    x_ptr, dt_ptr, a_ptr, b_ptr, c_ptr, continues, starts_ptr, dy_ptr,
    carried_ptr, terms_ptr, dx_ptr, ddt_ptr, db_ptr, length, channels, states,
    chunk_tokens: tl.constexpr, block: tl.constexpr, padded_states: tl.constexpr,
):  # fmt: skip
    """All of the backward pass that needs g, from a chunk's last token to its first."""
    first, count, d, n, tile, in_tile = _place(length, channels, states, chunk_tokens, block, padded_states)
    own = tl.program_id(0).to(tl.int64) * states * channels + tile
    a_log2 = tl.load(a_ptr + tile, mask=in_tile, other=0.0) * _LOG2_E
    later = tl.load(carried_ptr + own, mask=in_tile, other=0.0)
    # A chunk's last state is the next one's start. After a row's last chunk `later` is zero, so any state will do.
    to_next = tl.where((first + count) % length != 0, states * channels, 0)
    d_log = later * tl.load(starts_ptr + own + to_next, mask=in_tile, other=0.0)
    terms = tl.zeros([block], tl.float32)
    for index in range(count):
        token = first + count - 1 - index
        x, dt = _row(x_ptr, token, channels, d), _row(dt_ptr, token, channels, d)
        b = _row(b_ptr, token, states, n)[:, None]
        written = (dt * x)[None, :]
        d_log -= later * written * b
        terms += _row(terms_ptr, token, channels, d)
        g = later + _row(dy_ptr, token, channels, d)[None, :] * _row(c_ptr, token, states, n)[:, None]
        d_written = tl.sum(g * b, axis=0)
        ddt = (tl.sum(d_log * a_log2, axis=0) + terms) / _LOG2_E + x * d_written
        tl.store(dx_ptr + token * channels + d, dt * d_written, mask=d < channels)
        tl.store(ddt_ptr + token * channels + d, ddt, mask=d < channels)
        part = (token * tl.num_programs(1) + tl.program_id(1)) * states + n
        tl.store(db_ptr + part, tl.sum(g * written, axis=1), mask=n < states)
        later = g * _decay(dt, a_log2, continues, token)


def _sweep(kernel: Any, operands: list[Tensor], *others: Tensor, **options: bool) -> None:
    (batch, length, channels), states = operands[0].shape, len(operands[2])
    grid = (batch * triton.cdiv(length, CHUNK_TOKENS), triton.cdiv(channels, _CHANNELS))
    sizes = {"chunk_tokens": CHUNK_TOKENS, "block": _CHANNELS, "padded_states": triton.next_power_of_2(states)}
    kernel[grid](*operands, *others, length, channels, states, **options, **sizes, num_warps=1)


def _carry(carried: Tensor, decays: Tensor, reverse: bool) -> None:
    batch, chunks, width = carried.flatten(2).shape
    carry_kernel[batch, triton.cdiv(width, _CARRIED)](carried, decays, chunks, width, reverse, _CARRIED)


@torch.library.custom_op("orchestrator::selective_scan", mutates_args=["starts", "decays", "y"])
def _forward(operands: list[Tensor], starts: Tensor, decays: Tensor, y: Tensor) -> None:
    _sweep(forward_kernel, operands, starts, decays, y, summarize=True)
    _carry(starts, decays, reverse=False)
    _sweep(forward_kernel, operands, starts, decays, y, summarize=False)


@torch.library.custom_op("orchestrator::selective_scan_backward", mutates_args=["scratch", "gradients"])
def _backward(operands: list[Tensor], scratch: list[Tensor], gradients: list[Tensor]) -> None:
    carried, decays, last_u, terms, parts = scratch
    dx, ddt, da, db, dc = gradients
    _sweep(state_sweep_kernel, operands, carried, decays, terms, last_u, da, parts)
    torch.sum(parts, dim=2, out=dc)
    _carry(carried, decays, reverse=True)
    da.addcmul_(carried, last_u)  # what reaches the loss through later chunks
    _sweep(gradient_sweep_kernel, operands, carried, terms, dx, ddt, parts)
    torch.sum(parts, dim=2, out=db)


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Tensor) -> Tensor:
        x, _, a, *_ = operands
        starts = a.new_empty(len(x), triton.cdiv(x.shape[1], CHUNK_TOKENS), *a.shape)
        y = x.new_empty(x.shape)
        _forward(list(operands), starts, starts.new_empty(starts.shape), y)
        context.save_for_backward(*operands, starts)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, dt, a, b, c, _, starts = saved = context.saved_tensors
        carried, decays, last_u, da = (a.new_empty(starts.shape) for _ in range(4))
        # Each block of channels writes its own part of dB and dC. Atomic sums would differ from run to run.
        parts = a.new_empty(*x.shape[:2], triton.cdiv(x.shape[2], _CHANNELS), len(a))
        dx, ddt, db, dc = x.new_empty(x.shape), dt.new_empty(dt.shape), a.new_empty(b.shape), a.new_empty(c.shape)
        scratch = [carried, decays, last_u, a.new_empty(x.shape), parts]
        _backward([*saved, dy.contiguous()], scratch, [dx, ddt, da, db, dc])
        return dx, ddt, da.sum(dim=(0, 1)), db.to(b.dtype), dc.to(c.dtype), None


def selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, continues: Tensor | None = None) -> Tensor:
    """Gives y, in the shape and dtype of `x`. All sums are in fp32.

    Shapes: x and dt [batch, length, channels]; a [channels, n], in fp32; b and c [batch, length, n]. `continues` is
    [batch, length], and false where the state starts anew.
    """
    if continues is None:
        continues = x.new_ones(x.shape[:2], dtype=torch.bool)
    return _SelectiveScan.apply(*(operand.contiguous() for operand in (x, dt, a.T, b, c, continues)))
