"""AdamW, in torch's fused form. That needs no temporaries, on the CPU either, where offloaded state is updated."""

from collections.abc import Mapping

import torch

from orchestrator.engine.optimizers.base import OffloadKernel, StateTensor, UpdateRule, weight_decay_groups
from orchestrator.spec.train import TrainSpec


def _build(tensors: Mapping[str, torch.Tensor], train: TrainSpec) -> list[torch.optim.Optimizer]:
    groups = weight_decay_groups(tensors, train.weight_decay)
    return [torch.optim.AdamW(groups, fused=True, **train.optimizer.settings)]


def _state(_name: str, _shape: torch.Size) -> dict[str, StateTensor]:
    return {"exp_avg": StateTensor(), "exp_avg_sq": StateTensor()}


def _offload_kernel() -> OffloadKernel | None:
    from orchestrator.engine.optimizers import cpu_adam  # it imports DeepSpeed, which takes seconds

    return cpu_adam.KERNEL if cpu_adam.is_installed() else None


UPDATE_RULE = UpdateRule(_build, _state, offload_kernel=_offload_kernel)
