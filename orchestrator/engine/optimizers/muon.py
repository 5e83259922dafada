"""torch's Muon for the layers' matrices, and AdamW for all else, as its authors advise.

Updates are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate and one weight decay serve both.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from orchestrator.engine.optimizers import adamw
from orchestrator.engine.optimizers.base import (
    StateTensor,
    UpdateRule,
    is_embedding_or_head,
    is_weight_matrix,
    weight_decay_groups,
)
from orchestrator.spec.train import TrainSpec

_RMS_OF_ADAMW = 0.2


class MuonInFp32(torch.optim.Muon):
    """torch orthogonalizes in bf16, whose rounding would take two plans' fp32 curves apart by more than 1e-4."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        mean = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(mean, group["momentum"])  # Nesterov's look ahead
        direction /= direction.norm().clamp(min=group["eps"])
        wide = direction.T if len(direction) > direction.shape[1] else direction
        linear, cubic, quintic = group["ns_coefficients"]
        for _ in range(group["ns_steps"]):  # Newton-Schulz steps, which take all singular values near 1
            gram = wide @ wide.T
            wide.copy_(wide.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), wide, beta=linear))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction, alpha=group["lr"] * _RMS_OF_ADAMW * math.sqrt(max(weight.shape)))


def _is_orthogonalized(name: str, shape: torch.Size) -> bool:
    return len(shape) == 2 and is_weight_matrix(name, shape) and not is_embedding_or_head(name)


def _build(tensors: Mapping[str, torch.Tensor], train: TrainSpec) -> list[torch.optim.Optimizer]:
    settings = train.optimizer.settings
    momentum = settings.pop("momentum")
    matrices = {name: tensor for name, tensor in tensors.items() if _is_orthogonalized(name, tensor.shape)}
    others = {name: tensor for name, tensor in tensors.items() if name not in matrices}
    parts: list[torch.optim.Optimizer] = []
    if matrices:
        groups = weight_decay_groups(matrices, train.weight_decay)
        muon = MuonInFp32 if train.precision == "fp32" else torch.optim.Muon
        parts.append(muon(groups, momentum=momentum, adjust_lr_fn="match_rms_adamw"))
    if others:
        parts.append(torch.optim.AdamW(weight_decay_groups(others, train.weight_decay), fused=True, **settings))
    return parts


def _state(name: str, shape: torch.Size) -> Mapping[str, StateTensor]:
    if _is_orthogonalized(name, shape):
        return {"momentum_buffer": StateTensor()}
    return adamw.UPDATE_RULE.state(name, shape)


UPDATE_RULE = UpdateRule(_build, _state, gradient_copies=3)
