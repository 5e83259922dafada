"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) in PyTorch. For each head it computes, in fp32,

    S' = exp(g[t]) * S[t - 1]        S[t] = S' + beta[t] * k[t] ⊗ (v[t] - k[t] · S')        o[t] = q[t] · S[t]

with keys of length 1, and queries of length 1 / sqrt(key width). For a chunk that starts from the state S, this is

    r = v - a * (k S)        u = M (beta * r)        o = a * (q S) + (D * q kᵀ) u        next S = a[-1] * S + kᵀ (e * u)

D holds the decay from each token to each later one, `a` that from the chunk's start, and `e` that to its end. What a
token writes, u, depends on what the earlier ones wrote: M is the inverse of I + beta * D * k kᵀ below the diagonal.

Chunks are worked on a segment at a time. The backward pass keeps only M and the state at the start of each segment.
Inside, tensors are [chunks, batch × key heads, value heads of a key head or 1, tokens of a chunk, width].
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.models.families.recurrence import chunks

_CHUNK_TOKENS = 64
_SEGMENT_TOKENS = 8 * _CHUNK_TOKENS
_NORM_EPSILON = 1e-6
_SMALLEST_LOG_DECAY = -30.0  # less is lost in fp32's rounding anyway, and denormal numbers would slow a CPU down


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    continues: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the outputs, in the shape of `v`, and the last state, through which no gradient flows.

    Shapes: q and k [batch, tokens, key heads, key width]; v [batch, tokens, value heads, value width]; g and beta
    [batch, tokens, value heads]; state [batch, value heads, key width, value width]; continues [batch, tokens], false
    where the state restarts.
    """
    batch, _, key_heads, key_width = k.shape
    shape = (batch, v.shape[2], key_width, v.shape[3])
    if state is None:
        state = g.new_zeros(shape, dtype=torch.float32)
    if continues is not None:
        g = g.masked_fill(~continues[..., None], -torch.inf)
    start = state.float().reshape(batch * key_heads, -1, *shape[2:])
    outputs, last = _DeltaRule.apply(start, q, k, v, g[..., None], beta[..., None])
    return outputs, last.view(shape)


class _DeltaRule(torch.autograd.Function):
    """`sequences` are q, k, v, g and beta, each [batch, tokens, heads, width]."""

    @staticmethod
    def forward(context: Any, state: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
        v = sequences[2]
        outputs = v.new_empty(v.shape)
        kept = []
        for tokens in chunks(v.shape[1], _SEGMENT_TOKENS):
            segment = _Segment(*(sequence[:, tokens] for sequence in sequences))
            inverse = segment.invert()
            if any(context.needs_input_grad):
                kept += [state, inverse]
            states, _, u = segment.scan(state, inverse)
            _write_chunks(segment.read(states[:-1], u), outputs[:, tokens])
            state = states[-1].clone()
            del segment, states, _, u
        context.save_for_backward(*sequences, *kept)
        context.mark_non_differentiable(state)
        return outputs, state

    @staticmethod
    def backward(context: Any, d_outputs: Tensor, _d_state: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        sequences, starts, inverses = saved[:5], saved[5::2], saved[6::2]
        gradients = [sequence.new_empty(sequence.shape) for sequence in sequences]
        d_state = torch.zeros_like(starts[0])
        segments = zip(chunks(d_outputs.shape[1], _SEGMENT_TOKENS), starts, inverses, strict=True)
        for tokens, start, inverse in reversed(list(segments)):
            segment = _Segment(*(sequence[:, tokens] for sequence in sequences))
            d_state, *parts = segment.backward(start, inverse, d_outputs[:, tokens], d_state)
            for whole, part in zip(gradients, parts, strict=True):
                _write_chunks(part, whole[:, tokens])
            del segment, parts, part
        return None, *gradients


class _Segment:
    """Some chunks, with all that can be computed for them without the state."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
        self.key_heads = k.shape[2]
        self.q, self.k, self.v, g, self.beta = (_in_chunks(part, self.key_heads) for part in (q, k, v, g, beta))
        self.q_scale = _inverse_length(self.q).mul_(q.shape[-1] ** -0.5)
        self.k_scale = _inverse_length(self.k)
        self.q.mul_(self.q_scale)
        self.k.mul_(self.k_scale)
        # Each span of tokens is summed by itself: a difference of two running sums would lose its digits.
        spans = g.mT.expand(*g.shape[:-1], g.shape[-2]).triu(1).cumsum_(dim=-1)
        self.D = _decay_(spans).triu_().mT.contiguous()
        self.a = _decay_(g.cumsum(dim=-2))
        self.e = self.D[..., -1, :, None]
        self.scores = self.D * (self.q @ self.k.mT)
        self.overlaps = self.D * (self.k @ self.k.mT).tril_(-1)

    def invert(self) -> Tensor:
        """Gives M."""
        identity = torch.eye(self.D.shape[-1], device=self.D.device)
        return torch.linalg.solve_triangular(self.beta * self.overlaps, identity, upper=False, unitriangular=True)

    def scan(self, start: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the state before each chunk and after the last, and r and u."""
        states = start.new_empty(len(self.v) + 1, *start.shape)
        states[0] = start
        r = torch.empty_like(self.v)
        u = torch.empty_like(self.v)
        for chunk, (k, a) in enumerate(zip(self.k, self.a, strict=True)):
            torch.addcmul(self.v[chunk], a, k @ states[chunk], value=-1, out=r[chunk])
            torch.matmul(inverse[chunk], self.beta[chunk] * r[chunk], out=u[chunk])
            torch.matmul(k.mT, self.e[chunk] * u[chunk], out=states[chunk + 1])
            states[chunk + 1].addcmul_(a[..., -1:, :], states[chunk])
        return states, r, u

    def read(self, states: Tensor, u: Tensor) -> Tensor:
        return (self.scores @ u).addcmul_(self.a, self.q @ states)

    def backward(self, start: Tensor, inverse: Tensor, d_outputs: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
        """Gives the gradients of the first state, and of q, k, v, g and beta."""
        q, k, a, e = self.q, self.k, self.a, self.e
        states, r, u = self.scan(start, inverse)
        d_o = _in_chunks(d_outputs, self.key_heads)
        d_states, z = self._scan_back(inverse, d_o, d_last)
        before, d_after = states[:-1], d_states[1:]
        d_v = self.beta * z

        # Through the states.
        d_q = (d_o @ before.mT).mul_(a)
        d_k = (d_v @ before.mT).mul_(-a)
        d_k_written = (u @ d_after.mT).mul_(e)
        d_log_a = _dot(d_q, q) + _dot(d_k, k)
        d_log_a[..., -1:, :] += a[..., -1:, :] * (before * d_after).sum(dim=(-2, -1), keepdim=True)
        d_log_e = _dot(d_k_written, k)
        d_q = _sum_of_heads(d_q)
        d_k = _sum_of_heads(d_k.add_(d_k_written))
        del states, d_k_written, before, d_after

        # Through the products of tokens within a chunk.
        d_scores = d_o @ u.mT
        d_overlaps = (z @ u.mT).neg_()
        d_beta = _dot(z, r) + _dot(d_overlaps, self.overlaps)
        d_overlaps.mul_(self.beta)
        d_log_D = (d_scores * self.scores).addcmul_(d_overlaps, self.overlaps).tril_(-1)
        d_qk = _sum_of_heads(d_scores.mul_(self.D))
        d_kk = _sum_of_heads(d_overlaps.mul_(self.D)).tril_(-1)
        d_q += d_qk @ k
        d_k += (d_qk.mT @ q).add_((d_kk + d_kk.mT) @ k)

        # A token's g is part of `a` from that token on, of `e` before it, and of D for the spans that cross it.
        from_here_on = d_log_a + d_log_D.sum(dim=-1, keepdim=True) - d_log_D.sum(dim=-2)[..., None]
        d_g = from_here_on.flip(-2).cumsum(dim=-2).flip(-2)
        d_g[..., 1:, :] += d_log_e[..., :-1, :].cumsum(dim=-2)

        # Through the scaling of queries and keys to their lengths.
        d_q.addcmul_(q, _dot(d_q, q), value=-q.shape[-1]).mul_(self.q_scale)
        d_k.addcmul_(k, _dot(d_k, k), value=-1).mul_(self.k_scale)
        return d_states[0].clone(), d_q, d_k, d_v, d_g, d_beta

    def _scan_back(self, inverse: Tensor, d_o: Tensor, d_last: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the gradients of the states, and z, which is that of beta * r."""
        d_u = self.scores.mT @ d_o
        d_states = d_last.new_empty(len(d_o) + 1, *d_last.shape)
        torch.matmul(self.q.mT, self.a * d_o, out=d_states[:-1])
        d_states[-1] = d_last
        z = torch.empty_like(d_u)
        read_share = self.a * self.beta
        for chunk in reversed(range(len(d_o))):
            k, d_after = self.k[chunk], d_states[chunk + 1]
            torch.matmul(inverse[chunk].mT, d_u[chunk].addcmul_(self.e[chunk], k @ d_after), out=z[chunk])
            d_states[chunk].sub_(k.mT @ (read_share[chunk] * z[chunk])).addcmul_(self.a[chunk, ..., -1:, :], d_after)
        return d_states, z


def _in_chunks(sequence: Tensor, key_heads: int) -> Tensor:
    """Copies [batch, tokens, heads, width] into chunks. Zeros fill the last, which neither decay nor write."""
    size = min(_CHUNK_TOKENS, sequence.shape[1])
    missing = -sequence.shape[1] % size
    if missing:
        sequence = functional.pad(sequence, (0, 0, 0, 0, 0, missing))
    chunked = sequence.unflatten(2, (key_heads, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)
    return chunked.new_empty(chunked.shape, dtype=torch.float32).copy_(chunked).flatten(1, 2)


def _write_chunks(chunked: Tensor, sequence: Tensor) -> None:
    """Undoes `_in_chunks`, into a slice of [batch, tokens, heads, width]."""
    batch, tokens, heads, width = sequence.shape
    size = chunked.shape[-2]
    by_token = chunked.view(len(chunked), batch, heads, size, width).permute(1, 0, 3, 2, 4)
    full_chunks, rest = divmod(tokens, size)
    sequence[:, : full_chunks * size].unflatten(1, (full_chunks, size)).copy_(by_token[:, :full_chunks])
    if rest:
        sequence[:, -rest:] = by_token[:, -1, :rest]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, keepdim=True)


def _sum_of_heads(gradient: Tensor) -> Tensor:
    """Sums over the value heads that share a key head."""
    return gradient.sum(dim=2, keepdim=True) if gradient.shape[2] > 1 else gradient


def _inverse_length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square_().add_(_NORM_EPSILON).rsqrt_()


def _decay_(logs: Tensor) -> Tensor:
    """On a CPU, `exp` is slow for numbers that underflow, so those are set to zero afterwards."""
    decays = logs.clamp_(min=_SMALLEST_LOG_DECAY - 1).exp_()
    return torch.threshold_(decays, math.exp(_SMALLEST_LOG_DECAY), 0.0)
