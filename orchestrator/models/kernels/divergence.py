"""The distillation loss together with its gradients, so that neither model's logits are computed twice."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.divergence import Distillation, TokenDivergence
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernels.head import EachScore, SummedScore, cross_entropy_, is_plain_scorer, probe_scorer
from orchestrator.models.kernels.products import product


def is_plain_divergence(module: nn.Module) -> bool:
    return isinstance(module, TokenDivergence) and is_plain_scorer(module.scorers[0])


def fused_divergence(
    module: TokenDivergence, hidden: Tensor, taught: Tensor, targets: Tensor, counts: Tensor, how: Distillation
) -> Tensor:
    """The fused loss does the products. It is given each token's index for a target, and this loss for its own."""
    if not hidden.requires_grad or not len(hidden):
        return TokenDivergence.forward(module, hidden, taught, targets, counts, how)

    def negative_loss_(logits: Tensor, tokens: Tensor) -> Tensor:
        return -_loss_(module, logits, taught.index_select(0, tokens), targets.index_select(0, tokens), how)

    weight = module.scorers[0].weight
    indices = torch.arange(len(hidden), device=hidden.device)
    if weight.requires_grad:
        return -SummedScore.apply(hidden, weight, indices, counts, module.chunk_tokens, negative_loss_)
    return -(EachScore.apply(hidden, weight, indices, module.chunk_tokens, negative_loss_) * counts).sum()


def _loss_(module: TokenDivergence, logits: Tensor, taught: Tensor, targets: Tensor, how: Distillation) -> Tensor:
    """Gives each token's loss, and overwrites the student's logits with its gradient."""
    teacher = module.scorers[1]
    of_teacher = module.log_probabilities(
        product(taught, teacher.weight) if teacher.is_plain else teacher.logits(taught), how.temperature
    )
    of_student = module.log_probabilities(logits, how.temperature)
    if how.is_reverse:
        log_ratios = of_teacher.neg_().add_(of_student)
        weighted = log_ratios.mul_(of_student.exp_())
        divergence = weighted.sum(dim=1)
        gradient = weighted.addcmul_(of_student, divergence[:, None], value=-1)
    else:
        probabilities = of_teacher.exp()
        divergence = of_teacher.sub_(of_student).mul_(probabilities).sum(dim=1)
        gradient = of_student.exp_().sub_(probabilities)
    share = 1 - how.sft_weight
    losses = divergence * (share * how.temperature**2)
    if how.sft_weight:
        losses -= how.sft_weight * cross_entropy_(logits, targets)
    logits.mul_(how.sft_weight)[:, : module.vocabulary].add_(gradient, alpha=share * how.temperature)
    return losses


def compare_divergence(probe: Probe) -> Comparison:
    module = TokenDivergence(probe_scorer(probe), probe_scorer(probe))
    hidden, taught = probe.randoms((probe.tokens, probe.width), (probe.tokens, probe.width))
    targets = torch.arange(probe.tokens, device=probe.device) * 7 % module.vocabulary
    how = Distillation(temperature=2.0, sft_weight=0.25)
    given: dict[str, Any] = {"taught": taught, "targets": targets, "counts": targets.float() % 3, "how": how}
    return Comparison(partial(fused_divergence, module, **given), partial(module, **given), [hidden])
