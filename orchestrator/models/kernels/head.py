"""The head's log-probabilities together with their gradients, so that no logits are kept or computed twice."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.scorer import TokenScorer

Tensor = torch.Tensor

CrossEntropy = Callable[[Tensor, Tensor], Tensor]
"""Gives the log-probability of each target, and overwrites the logits with the gradient of its negative."""

_MOST_ROUNDINGS = 8  # of a sum over chunks in bf16; past that it is kept in fp32
_LARGER_WITHOUT_A_COPY = 3  # half-precision logits alone take a third of what they do beside a copy in fp32


def is_plain_scorer(module: nn.Module) -> bool:
    """In fp16 the logits' gradients would underflow, as they are made before the loss scale is known."""
    return isinstance(module, TokenScorer) and module.is_plain and module.dtype != torch.float16


def fused_scores(scorer: TokenScorer, hidden: Tensor, targets: Tensor, summed: bool = False) -> Tensor:
    return _scores(scorer, hidden, targets, summed, scorer.chunk_tokens, cross_entropy_)


def triton_scores(scorer: TokenScorer, hidden: Tensor, targets: Tensor, summed: bool = False) -> Tensor:
    from orchestrator.models.kernels.triton_ops.cross_entropy import cross_entropy_

    tokens = scorer.chunk_tokens if hidden.dtype == torch.float32 else _LARGER_WITHOUT_A_COPY * scorer.chunk_tokens
    return _scores(scorer, hidden, targets, summed, tokens, cross_entropy_)


def _scores(
    scorer: TokenScorer, hidden: Tensor, targets: Tensor, summed: bool, tokens: int, cross_entropy: CrossEntropy
) -> Tensor:
    head_trains = scorer.weight.requires_grad
    if not hidden.requires_grad or not len(hidden) or (head_trains and not summed):
        return TokenScorer.forward(scorer, hidden, targets, summed)
    if head_trains:
        return SummedScore.apply(hidden, scorer.weight, targets, tokens, cross_entropy)
    scores = EachScore.apply(hidden, scorer.weight, targets, tokens, cross_entropy)
    return scores.sum() if summed else scores


def compare_scores(forward: Callable[..., Tensor], probe: Probe) -> Comparison:
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary = 31 * probe.width + 1
    config = LlamaConfig(hidden_size=probe.width, num_attention_heads=1, num_hidden_layers=0, vocab_size=vocabulary)
    scorer = probe.filled(lambda: TokenScorer(LlamaForCausalLM(config)))
    scorer.requires_grad_(False)
    targets = torch.arange(probe.tokens, device=probe.device) * 7 % vocabulary
    hidden = probe.randoms((probe.tokens, probe.width))
    return Comparison(partial(forward, scorer, targets=targets), partial(scorer, targets=targets), hidden)


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Shapes: logits [tokens, vocabulary]; targets [tokens]."""
    exact, wanted = logits.float(), targets[:, None]
    scores = exact.sub_(exact.amax(dim=1, keepdim=True)).gather(1, wanted)
    total = exact.exp_().sum(dim=1, keepdim=True)
    scores -= total.log()
    exact.div_(total).scatter_(1, wanted, scores.expm1())
    if exact is not logits:
        logits.copy_(exact)
    return scores.flatten()


def _chunks(
    hidden: Tensor, weight: Tensor, targets: Tensor, tokens: int, cross_entropy: CrossEntropy
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, its scores, and the gradient of their negative by the logits. All share one buffer."""
    # Were they cut evenly, fewer tokens could make a larger chunk, and need more memory than was planned and rehearsed.
    tokens = min(tokens, len(hidden))
    buffer = hidden.new_empty(tokens, len(weight))
    for start in range(0, len(hidden), tokens):
        rows = slice(start, start + tokens)
        logits = buffer[: len(targets[rows])].addmm_(hidden[rows], weight.T, beta=0)
        yield rows, cross_entropy(logits, targets[rows]), logits


class EachScore(torch.autograd.Function):
    """For a frozen head."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, tokens: int, cross_entropy: CrossEntropy
    ) -> Tensor:
        scores, slopes = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for rows, chunk_scores, gradient in _chunks(hidden, weight, targets, tokens, cross_entropy):
            scores[rows] = chunk_scores
            slopes[rows].addmm_(gradient, weight, beta=0, alpha=-1)
        context.save_for_backward(slopes)
        return scores

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = context.saved_tensors
        return (slopes * gradient[:, None]).to(slopes.dtype), None, None, None, None


class SummedScore(torch.autograd.Function):
    """For a head that trains. Its gradient can be had beforehand only if all tokens count the same."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, tokens: int, cross_entropy: CrossEntropy
    ) -> Tensor:
        scores, of_hidden = [], torch.empty_like(hidden)
        is_rounded_often = len(hidden) > _MOST_ROUNDINGS * tokens
        of_weight = torch.zeros_like(weight, dtype=torch.float32 if is_rounded_often else weight.dtype)
        for rows, chunk_scores, gradient in _chunks(hidden, weight, targets, tokens, cross_entropy):
            of_hidden[rows].addmm_(gradient, weight, beta=0, alpha=-1)
            if of_weight.dtype == weight.dtype:
                of_weight.addmm_(gradient.T, hidden[rows], alpha=-1)
            else:
                of_weight.sub_(gradient.T @ hidden[rows])
            scores.append(chunk_scores)
        context.slopes = of_hidden, of_weight
        return torch.cat(scores).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (of_hidden, of_weight), context.slopes = context.slopes, None
        return of_hidden.mul_(gradient), of_weight.mul_(gradient).to(of_hidden.dtype), None, None, None
