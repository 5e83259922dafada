"""The divergence from a teacher on the trained tokens (Hinton et al., 2015), with a share of their cross-entropy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.divergence import Distillation
from orchestrator.models.network import Network
from orchestrator.spec.task_keys import DistillKeys
from orchestrator.tasks.base import Batch, Objective
from orchestrator.tasks.next_token import Predicting, next_token

_EVEN_SHARES = "even shares"


class DistillObjective(Objective):
    """An outcome is the example's even share of its micro-batch's divergence, cross-entropy and trained tokens.

    The scores only sum those up, so it does not matter which example they come from.
    """

    def __init__(self, keys: DistillKeys, config: PreTrainedConfig, packing: bool = False) -> None:
        self._how = Distillation(keys.temperature, keys.divergence == "reverse_kl", keys.sft_weight)
        self._next_token = next_token(config, packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self._next_token.collate(examples) | {_EVEN_SHARES: torch.full((len(examples), 1), 1 / len(examples))}

    def loss_sum(self, network: Network, batch: Batch) -> torch.Tensor:
        taught, (hidden, targets, counts, _) = self._states(network, batch)
        return network.sequence_group.summed(network.divergence(hidden, taught, targets, counts, self._how))

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        taught, (hidden, targets, counts, _) = self._states(network, batch)
        divergence = network.divergence(hidden, taught, targets, counts, self._how._replace(sft_weight=0))
        sums = torch.stack([divergence, -network.scorer(hidden, targets, counts), counts.sum()])
        sums = network.sequence_group.summed(sums)
        return sums[0].lerp(sums[1], self._how.sft_weight), batch[_EVEN_SHARES] * sums

    def _states(self, network: Network, batch: Batch) -> tuple[torch.Tensor, Predicting]:
        """The teacher goes first, so that its activations are gone before the student's are kept."""
        assert network.teacher
        with torch.no_grad():
            taught = self._next_token.predicting(network.teacher, batch).hidden
        return taught, self._next_token.predicting(network, batch)

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        divergence, cross_entropy, tokens = outcomes.sum(axis=0).tolist()
        return {"teacher_kl": divergence / tokens / self._how.temperature**2, "sft_loss": cross_entropy / tokens}

    def prompt_and_answer(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        return self._next_token.prompt_and_answer(example)
