"""The reference scans, in PyTorch and in the papers' notation. Both compute, in fp32 and a chunk of tokens at a time,

    h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * x[t] * B[t]        y[t] = h[t] · C[t]

and keep only the state at the start of each chunk. `continues` is [batch, tokens], and false where the state restarts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orchestrator.models.families.recurrence import carry_, chunks, time_first

_MOST_TOKENS = 256
_FEWEST_TOKENS = 8
_STATES_IN_A_CHUNK = 2**25
_DUAL_TOKENS = 128


def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None = None, continues: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mamba's scan. It gives y, and the last state, through which no gradient flows.

    Shapes: x and dt [batch, tokens, channels]; A [channels, n]; B and C [batch, tokens, n]; state [batch, channels, n].
    """
    start = A.new_zeros(len(x), *A.T.shape) if state is None else state.mT
    y, last = _SelectiveScan.apply(x, dt, A.T.contiguous(), B, C, start, continues)
    return y, last.mT


def _chunks_of(x: Tensor, state: Tensor) -> list[slice]:
    tokens = min(_MOST_TOKENS, _STATES_IN_A_CHUNK // state.numel())
    return chunks(x.shape[1], max(_FEWEST_TOKENS, tokens))


def _states(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, start: Tensor, continues: Tensor | None, chunk: slice
) -> tuple[Tensor, Tensor]:
    """Gives the decay and the state of each token in a chunk, both [tokens, batch, n, channels]."""
    decays = (dt[:, :, None] * A).exp_()
    if continues is not None:
        decays.mul_(time_first(continues, chunk)[..., None, None])
    states = (dt * x)[:, :, None] * B[..., None]
    states[0].addcmul_(decays[0], start)
    carry_(decays[1:], states, False)
    return decays, states


class _SelectiveScan(torch.autograd.Function):
    """`sequences` are x, dt, B and C. A chunk of each is [tokens, batch, width]."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, continues: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        sequences = (x, dt, B, C)
        y = x.new_empty(x.shape)
        parts = _chunks_of(x, state)
        starts = state.new_empty(len(parts), *state.shape)
        for chunk, start in zip(parts, starts, strict=True):
            x, dt, B, C = (time_first(sequence, chunk) for sequence in sequences)
            states = _states(x, dt, A, B, start.copy_(state), continues, chunk)[1]
            y[:, chunk] = (C[:, :, None] @ states).squeeze(2).transpose(0, 1)
            state = states[-1].clone()
            del states
        context.save_for_backward(*sequences, A, starts, continues)
        context.mark_non_differentiable(state)
        return y, state

    @staticmethod
    def backward(context: Any, d_y: Tensor, _d_state: Tensor) -> tuple[Tensor | None, ...]:
        *sequences, A, starts, continues = context.saved_tensors
        gradients = [sequence.new_empty(sequence.shape) for sequence in sequences]
        d_A = torch.zeros_like(A)
        d_later = torch.zeros_like(starts[0])
        for chunk, start in reversed(list(zip(_chunks_of(d_y, starts[0]), starts, strict=True))):
            x, dt, B, C, dy = (time_first(sequence, chunk) for sequence in (*sequences, d_y))
            decays, states = _states(x, dt, A, B, start, continues, chunk)
            d_states = dy[:, :, None] * C[..., None]
            d_states[-1] += d_later
            carry_(decays[1:], d_states, True)
            d_C = (states @ dy[..., None]).squeeze(3)
            d_B = (d_states @ (dt * x)[..., None]).squeeze(3)
            d_written = (B[:, :, None] @ d_states).squeeze(2)
            # In place, `d_states` becomes the gradient of dt × A, and `decays` serves as scratch.
            d_later = d_states.mul_(decays)[0].clone()
            d_states[1:].mul_(states[:-1])
            d_states[0].mul_(start)
            d_A += decays.copy_(d_states).mul_(dt[:, :, None]).sum(dim=(0, 1))
            d_dt = d_states.mul_(A).sum(dim=2).addcmul_(d_written, x)
            for whole, part in zip(gradients, (d_written * dt, d_dt, d_B, d_C), strict=True):
                whole[:, chunk] = part.transpose(0, 1)
            del decays, states, d_states
        return *gradients[:2], d_A, *gradients[2:], None, None


def dual_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None = None, continues: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan. With one decay for each head, a chunk is a product of matrices, like masked attention.

    Shapes: x [batch, tokens, heads, channels]; dt [batch, tokens, heads]; A [heads]; B and C
    [batch, tokens, groups, n]; state [batch, heads, channels, n].
    """
    if state is None:
        state = A.new_zeros(len(x), *x.shape[2:], B.shape[-1])
    if continues is None:
        continues = x.new_ones(x.shape[:2], dtype=torch.bool)
    splits = [sequence.split(_DUAL_TOKENS, dim=1) for sequence in (x, dt, B, C, continues)]
    outputs = []
    for chunk in zip(*splits, strict=True):
        output, state = checkpoint(_dual_chunk, *chunk, A, state, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    assert state is not None
    return torch.cat(outputs, dim=1), state


def _dual_chunk(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, continues: Tensor, A: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Inside, tensors are [batch, groups, heads of a group or 1, …]."""
    tokens, groups = B.shape[1:3]
    written = (x.float() * dt[..., None]).transpose(1, 2).unflatten(1, (groups, -1))
    log_decays = (dt * A).masked_fill(~continues[..., None], -torch.inf).mT.unflatten(1, (groups, -1))
    B = B.float().transpose(1, 2)[:, :, None]
    C = C.float().transpose(1, 2)[:, :, None]
    state = state.unflatten(1, (groups, -1))
    # Each span of tokens is summed by itself: a difference of two running sums would lose its digits.
    decays = log_decays[..., None].expand(*log_decays.shape, tokens).tril(-1).cumsum(dim=-2).exp()
    from_start = log_decays.cumsum(dim=-1).exp()[..., None]
    y = (decays * (C @ B.mT).tril()) @ written + from_start * (C @ state.mT)
    state = from_start[..., -1:, :] * state + (written * decays[..., -1, :, None]).mT @ B
    return y.flatten(1, 2).transpose(1, 2).to(x.dtype), state.flatten(1, 2)
