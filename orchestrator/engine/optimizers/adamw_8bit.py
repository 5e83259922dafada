"""bitsandbytes' AdamW, whose two moments take a byte each, with one scale for each block (Dettmers et al., 2022)."""

import importlib
import math
from collections.abc import Mapping

import torch

from orchestrator.engine.optimizers import adamw
from orchestrator.engine.optimizers.base import StateTensor, UpdateRule, is_embedding_or_head, weight_decay_groups
from orchestrator.models.bitsandbytes_import import import_bitsandbytes
from orchestrator.spec.train import TrainSpec

_BLOCK = 256
_FEWEST_ELEMENTS = 4096


def _is_quantized(name: str, shape: torch.Size) -> bool:
    """The rows of an embedding get gradients of very different sizes, which 8 bits are known to make unstable."""
    return shape.numel() >= _FEWEST_ELEMENTS and not is_embedding_or_head(name)


def _build(tensors: Mapping[str, torch.Tensor], train: TrainSpec) -> list[torch.optim.Optimizer]:
    import_bitsandbytes()
    quantized = {name: tensor for name, tensor in tensors.items() if _is_quantized(name, tensor.shape)}
    others = {name: tensor for name, tensor in tensors.items() if name not in quantized}
    parts = adamw.UPDATE_RULE.build(others, train) if others else []
    if quantized:
        groups = weight_decay_groups(quantized, train.weight_decay)
        optimizer_class = importlib.import_module("bitsandbytes.optim").AdamW8bit
        parts.append(optimizer_class(groups, min_8bit_size=_FEWEST_ELEMENTS, **train.optimizer.settings))
    return parts


def _state(name: str, shape: torch.Size) -> Mapping[str, StateTensor]:
    if not _is_quantized(name, shape):
        return adamw.UPDATE_RULE.state(name, shape)
    codes = StateTensor(torch.uint8)
    scales = StateTensor(shape=(math.ceil(shape.numel() / _BLOCK),))
    return {"state1": codes, "state2": codes, "absmax1": scales, "absmax2": scales}


UPDATE_RULE = UpdateRule(_build, _state, not_saved=("qmap1", "qmap2"))
