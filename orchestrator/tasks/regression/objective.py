"""Squared error on a head's one output, and the correlations of its predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.spec.task_keys import Head
from orchestrator.tasks.base import Batch, PerExample
from orchestrator.tasks.correlation import pearson, ranks
from orchestrator.tasks.sequence_head import SequenceHead


class RegressionObjective(PerExample):
    """An outcome is the score and its prediction, both in the head's own unit."""

    def __init__(self, head: Head, config: PreTrainedConfig, packing: bool = False) -> None:
        self._scale, self._offset = head.scale, head.offset
        self._head = SequenceHead(config, packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        scores = (np.array([example["label"] for example in examples]) - self._offset) / self._scale
        inputs = self._head.collate([example["input_ids"] for example in examples])
        return inputs | {"scores": torch.tensor(scores, dtype=torch.float32)}

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self._head.outputs(network, batch)[:, 0]
        loss = functional.mse_loss(outputs, batch["scores"], reduction="sum")
        return loss, torch.stack([batch["scores"], outputs], dim=1)

    def predict(self, network: Network, batch: Batch) -> torch.Tensor:
        return self._head.outputs(network, batch).cpu().double() * self._scale + self._offset

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        right, predicted = outcomes.T
        return {
            "mse": float(np.square((right - predicted) * self._scale).mean()),
            "pearson": pearson(right, predicted),
            "spearman": pearson(ranks(right), ranks(predicted)),
        }
