"""Adafactor as T-Few uses it: transformers' own, with parameter scaling and the job's learning rate."""

from collections.abc import Mapping

import torch
from transformers.optimization import Adafactor

from orchestrator.engine.optimizers.base import StateTensor, UpdateRule, weight_decay_groups
from orchestrator.spec.train import TrainSpec


def _build(tensors: Mapping[str, torch.Tensor], train: TrainSpec) -> list[torch.optim.Optimizer]:
    groups = weight_decay_groups(tensors, train.weight_decay)
    return [Adafactor(groups, lr=0.0, scale_parameter=True, relative_step=False)]


def _state(_name: str, shape: torch.Size) -> dict[str, StateTensor]:
    """Of a matrix it keeps only the means of the squared gradient over rows and over columns."""
    if len(shape) < 2:
        return {"exp_avg_sq": StateTensor(shape=tuple(shape))}
    *stack, rows, columns = shape
    return {
        "exp_avg_sq_row": StateTensor(shape=(*stack, rows)),
        "exp_avg_sq_col": StateTensor(shape=(*stack, columns)),
    }


UPDATE_RULE = UpdateRule(_build, _state, not_saved=("RMS",), gradient_copies=3)
