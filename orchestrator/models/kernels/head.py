"""The head's log-probabilities together with their gradients, so that no logits are kept or computed twice.

torch's `linear_cross_entropy` computes the logits twice unless their losses are summed, takes no Triton kernel for
a chunk, and is missing from the older versions of torch that are supported.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernels.products import product
from orchestrator.models.scorer import TokenScorer

Tensor = torch.Tensor

CrossEntropy = Callable[[Tensor, Tensor], Tensor]
"""Gives the log-probability of each target, and overwrites the logits with the gradient of its negative."""

_MOST_ROUNDINGS = 8  # of a sum over chunks in bf16; past that it is kept in fp32
_LARGER_WITHOUT_A_COPY = 3  # half-precision logits alone take a third of what they do beside a copy in fp32


def is_plain_scorer(module: nn.Module) -> bool:
    """In fp16 the logits' gradients would underflow, as they are made before the loss scale is known."""
    return isinstance(module, TokenScorer) and module.is_plain and module.dtype != torch.float16


def fused_scores(scorer: TokenScorer, hidden: Tensor, targets: Tensor, counts: Tensor | None = None) -> Tensor:
    return _scores(scorer, hidden, targets, counts, scorer.chunk_tokens, cross_entropy_)


def triton_scores(scorer: TokenScorer, hidden: Tensor, targets: Tensor, counts: Tensor | None = None) -> Tensor:
    from orchestrator.models.kernels.triton_ops.cross_entropy import cross_entropy_

    tokens = scorer.chunk_tokens
    if hidden.dtype != torch.float32:
        tokens *= _LARGER_WITHOUT_A_COPY
    return _scores(scorer, hidden, targets, counts, tokens, cross_entropy_)


def _scores(
    scorer: TokenScorer,
    hidden: Tensor,
    targets: Tensor,
    counts: Tensor | None,
    tokens: int,
    cross_entropy: CrossEntropy,
) -> Tensor:
    head_trains = scorer.weight.requires_grad
    if not hidden.requires_grad or not len(hidden) or (head_trains and counts is None):
        return TokenScorer.forward(scorer, hidden, targets, counts)
    if head_trains:
        return SummedScore.apply(hidden, scorer.weight, targets, counts, tokens, cross_entropy)
    scores = EachScore.apply(hidden, scorer.weight, targets, tokens, cross_entropy)
    return scores if counts is None else (scores * counts).sum()


def probe_scorer(probe: Probe) -> TokenScorer:
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary = 31 * probe.width + 1
    config = LlamaConfig(hidden_size=probe.width, num_attention_heads=1, num_hidden_layers=0, vocab_size=vocabulary)
    scorer = probe.filled(lambda: TokenScorer(LlamaForCausalLM(config)))
    assert isinstance(scorer, TokenScorer)
    return scorer.requires_grad_(False)


def compare_scores(forward: Callable[..., Tensor], probe: Probe) -> Comparison:
    scorer = probe_scorer(probe)
    targets = torch.arange(probe.tokens, device=probe.device) * 7 % scorer.vocabulary
    hidden = probe.randoms((probe.tokens, probe.width))
    return Comparison(partial(forward, scorer, targets=targets), partial(scorer, targets=targets), hidden)


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Shapes: logits [tokens, vocabulary]; targets [tokens]."""
    exact = logits.float()
    wanted = targets[:, None]
    scores = exact.sub_(exact.amax(dim=1, keepdim=True)).gather(1, wanted)
    total = exact.exp_().sum(dim=1, keepdim=True)
    scores -= total.log()
    exact.div_(total).scatter_(1, wanted, scores.expm1())
    if exact is not logits:
        logits.copy_(exact)
    return scores.flatten()


def _chunks(count: int, tokens: int) -> list[slice]:
    # Were they cut evenly, fewer tokens could make a larger chunk, and need more memory than the dry-run step did.
    return [slice(start, start + tokens) for start in range(0, count, tokens)]


class EachScore(torch.autograd.Function):
    """Gives each token's score, under a frozen head."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, tokens: int, cross_entropy: CrossEntropy
    ) -> Tensor:
        scores = hidden.new_empty(len(hidden), dtype=torch.float32)
        of_negative = torch.empty_like(hidden)
        for rows in _chunks(len(hidden), tokens):
            logits = product(hidden[rows], weight)
            scores[rows] = cross_entropy(logits, targets[rows])
            of_negative[rows] = product(logits, weight.T)
            del logits  # before the next are made
        context.save_for_backward(of_negative)
        return scores

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (of_negative,) = context.saved_tensors
        return (of_negative * -gradient[:, None]).to(of_negative.dtype), None, None, None, None


class SummedScore(torch.autograd.Function):
    """Gives the sum of the scores. A trained head's gradient is known beforehand only if each token's count is."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        counts: Tensor,
        tokens: int,
        cross_entropy: CrossEntropy,
    ) -> Tensor:
        scores = []
        d_hidden = torch.empty_like(hidden)
        is_rounded_often = len(hidden) > _MOST_ROUNDINGS * tokens
        d_weight = torch.zeros_like(weight, dtype=torch.float32 if is_rounded_often else weight.dtype)
        for rows in _chunks(len(hidden), tokens):
            logits = product(hidden[rows], weight)
            scores.append(cross_entropy(logits, targets[rows]))
            d_hidden[rows] = product(logits, weight.T).mul_(-counts[rows, None])
            counted = hidden[rows].clone().mul_(counts[rows, None])
            if d_weight.dtype == weight.dtype:
                d_weight.addmm_(logits.T, counted, alpha=-1)
            else:
                d_weight.sub_(logits.T @ counted)
            del logits, counted
        context.gradients = d_hidden, d_weight
        return (torch.cat(scores) * counts).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = context.gradients
        context.gradients = None
        return d_hidden.mul_(gradient), d_weight.mul_(gradient).to(d_hidden.dtype), None, None, None, None
