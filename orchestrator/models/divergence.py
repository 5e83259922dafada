"""How far a student's next-token distributions are from its teacher's. Neither model's logits are ever all held."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orchestrator.models.scorer import TokenScorer


class Distillation(NamedTuple):
    temperature: float = 1.0
    is_reverse: bool = False
    sft_weight: float = 0.0


class TokenDivergence(nn.Module):
    """Shares both heads' parameters, so that ZeRO-3 gathers them once, however many chunks this rank has."""

    def __init__(self, student: TokenScorer, teacher: TokenScorer) -> None:
        super().__init__()
        self.scorers = (student, teacher)
        for owner, scorer in zip(("student", "teacher"), self.scorers, strict=True):
            for name, parameter in scorer.named_parameters():
                self.register_parameter(f"{owner}_{name}", parameter)
        self.vocabulary = min(student.vocabulary, teacher.vocabulary)
        """Models of one family pad their heads to different sizes. The rows past both tokenizers stand for nothing."""
        self.chunk_tokens = min(student.chunk_tokens, teacher.chunk_tokens)

    def forward(self, hidden: Tensor, taught: Tensor, targets: Tensor, counts: Tensor, how: Distillation) -> Tensor:
        """Gives the loss, summed over tokens that each count `counts` times, in fp32.

        `hidden` and `taught` are the student's and the teacher's states, each [tokens, its hidden size].
        """
        loss_of = partial(self._loss_sum, how)
        *earlier, last = zip(*(it.split(self.chunk_tokens) for it in (hidden, taught, targets, counts)), strict=True)
        losses = [checkpoint(loss_of, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
        return torch.stack([*losses, loss_of(*last)]).sum()

    def log_probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        common = logits[:, : self.vocabulary]
        return (common.float() / temperature if temperature != 1 else common).log_softmax(1, dtype=torch.float32)

    def _loss_sum(self, how: Distillation, hidden: Tensor, taught: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
        student, teacher = self.scorers
        of_teacher = self.log_probabilities(teacher.logits(taught), how.temperature)
        logits = student.logits(hidden)
        of_student = self.log_probabilities(logits, how.temperature)
        first, second = (of_student, of_teacher) if how.is_reverse else (of_teacher, of_student)
        losses = (first.exp() * (first - second)).sum(dim=1) * how.temperature**2
        if how.sft_weight:
            losses = losses.lerp(functional.cross_entropy(logits.float(), targets, reduction="none"), how.sft_weight)
        return (losses * counts).sum()
