"""The reference scans, in PyTorch. Both compute, in fp32 and a chunk of tokens at a time,

    h[t] = exp(step[t] * rates) * h[t - 1] + step[t] * inputs[t] * writes[t]        y[t] = h[t] · reads[t]

and keep only the state at the start of each chunk. In the papers `rates`, `writes` and `reads` are A, B and C.
"""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from orchestrator.models.families.recurrence import carry_, chunks, time_first

_MOST_TOKENS, _FEWEST_TOKENS = 256, 8
_STATES_IN_A_CHUNK = 2**25
_DUAL_TOKENS = 128

Tensor = torch.Tensor


def selective_scan(
    inputs: Tensor,
    step: Tensor,
    rates: Tensor,
    writes: Tensor,
    reads: Tensor,
    state: Tensor | None = None,
    continues: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba's. Gives y, and the last state, through which no gradient flows.

    Shapes: inputs and step [batch, length, channels]; rates [channels, n]; writes and reads [batch, length, n];
    state [batch, channels, n]; continues [batch, length], false where the state starts anew.
    """
    start = rates.new_zeros(len(inputs), *rates.T.shape) if state is None else state.mT
    outputs, last = _SelectiveScan.apply(inputs, step, rates.T.contiguous(), writes, reads, start, continues)
    return outputs, last.mT


def _chunks_of(inputs: Tensor, state: Tensor) -> list[slice]:
    return chunks(inputs.shape[1], max(_FEWEST_TOKENS, min(_MOST_TOKENS, _STATES_IN_A_CHUNK // state.numel())))


def _states(
    inputs: Tensor, step: Tensor, rates: Tensor, writes: Tensor, start: Tensor, continues: Tensor | None, chunk: slice
) -> tuple[Tensor, Tensor]:
    """The decay and the state of each token in a chunk: [tokens, batch, n, channels]."""
    decays = (step[:, :, None] * rates).exp_()
    if continues is not None:
        decays.mul_(time_first(continues, chunk)[..., None, None])
    states = (step * inputs)[:, :, None] * writes[..., None]
    states[0].addcmul_(decays[0], start)
    carry_(decays[1:], states, False)
    return decays, states


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Any) -> tuple[Tensor, Tensor]:
        inputs, step, rates, writes, reads, state, continues = operands
        outputs, parts = inputs.new_empty(inputs.shape), _chunks_of(inputs, state)
        starts = state.new_empty(len(parts), *state.shape)
        for chunk, start in zip(parts, starts, strict=True):
            x, dt, b, c = (time_first(it, chunk) for it in (inputs, step, writes, reads))
            states = _states(x, dt, rates, b, start.copy_(state), continues, chunk)[1]
            outputs[:, chunk] = (c[:, :, None] @ states).squeeze(2).transpose(0, 1)
            state = states[-1].clone()
            del states
        context.save_for_backward(inputs, step, rates, writes, reads, starts, continues)
        context.mark_non_differentiable(state)
        return outputs, state

    @staticmethod
    def backward(context: Any, d_outputs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, step, rates, writes, reads, starts, continues = context.saved_tensors
        gradients = [it.new_empty(it.shape) for it in (inputs, step, writes, reads)]
        d_rates, d_later = torch.zeros_like(rates), torch.zeros_like(starts[0])
        for chunk, start in reversed(list(zip(_chunks_of(inputs, starts[0]), starts, strict=True))):
            x, dt, b, c, dy = (time_first(it, chunk) for it in (inputs, step, writes, reads, d_outputs))
            decays, states = _states(x, dt, rates, b, start, continues, chunk)
            d_states = dy[:, :, None] * c[..., None]
            d_states[-1] += d_later
            carry_(decays[1:], d_states, True)
            dc = (states @ dy[..., None]).squeeze(3)
            db = (d_states @ (dt * x)[..., None]).squeeze(3)
            d_written = (b[:, :, None] @ d_states).squeeze(2)
            # In place, `d_states` becomes the gradient of step × rates, and `decays` serves as scratch.
            d_later = d_states.mul_(decays)[0].clone()
            d_states[1:].mul_(states[:-1])
            d_states[0].mul_(start)
            d_rates += decays.copy_(d_states).mul_(dt[:, :, None]).sum(dim=(0, 1))
            d_dt = d_states.mul_(rates).sum(dim=2).addcmul_(d_written, x)
            for whole, part in zip(gradients, (d_written * dt, d_dt, db, dc), strict=True):
                whole[:, chunk] = part.transpose(0, 1)
            del decays, states, d_states
        return *gradients[:2], d_rates, *gradients[2:], None, None


def dual_scan(
    inputs: Tensor, step: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mamba-2's. With one rate for each head, a chunk is a product of matrices, like masked attention.

    Shapes: inputs [batch, length, heads, channels]; step [batch, length, heads]; rates [heads]; writes and reads
    [batch, length, groups, n]; state [batch, heads, channels, n].
    """
    if state is None:
        state = rates.new_zeros(len(inputs), *inputs.shape[2:], writes.shape[-1])
    outputs = []
    for parts in zip(*(it.split(_DUAL_TOKENS, dim=1) for it in (inputs, step, writes, reads)), strict=True):
        output, state = checkpoint(_dual_chunk, *parts, rates, state, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    assert state is not None
    return torch.cat(outputs, dim=1), state


def _dual_chunk(
    inputs: Tensor, step: Tensor, writes: Tensor, reads: Tensor, rates: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Inside, tensors are [batch, groups, heads of a group, …]."""
    tokens, groups = writes.shape[1:3]
    written = (inputs.float() * step[..., None]).transpose(1, 2).unflatten(1, (groups, -1))
    logs = (step * rates).mT.unflatten(1, (groups, -1))
    b, c = (it.float().transpose(1, 2)[:, :, None] for it in (writes, reads))
    state = state.unflatten(1, (groups, -1))
    # Each stretch is summed by itself: a difference of two running sums would lose its digits.
    decays = logs[..., None].expand(*logs.shape, tokens).tril(-1).cumsum(dim=-2).exp()
    from_start = logs.cumsum(dim=-1).exp()[..., None]
    outputs = (decays * (c @ b.mT).tril()) @ written + from_start * (c @ state.mT)
    state = from_start[..., -1:, :] * state + (written * decays[..., -1, :, None]).mT @ b
    return outputs.flatten(1, 2).transpose(1, 2).to(inputs.dtype), state.flatten(1, 2)
