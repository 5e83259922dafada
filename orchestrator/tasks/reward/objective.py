"""The Bradley-Terry loss on the rewards of a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from orchestrator.data.examples import SEQUENCES, Example, sequences_of
from orchestrator.models.network import Network
from orchestrator.spec.task_keys import RewardKeys
from orchestrator.tasks.base import Batch, PerExample, ranking_scores
from orchestrator.tasks.reward.encoder import MARGIN
from orchestrator.tasks.sequence_head import SequenceHead


class RewardObjective(PerExample):
    """An outcome is the reward margin: the reward of the chosen answer less that of the rejected one."""

    def __init__(self, keys: RewardKeys, config: PreTrainedConfig, packing: bool = False) -> None:
        self._margin = keys.margin
        self._head = SequenceHead(config, packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        """`ends` has each example's first and last sequence, which are the same in a row that is only to be scored."""
        sequences = [ids for example in examples for ids in sequences_of(example)]
        counts = np.array([len(example[SEQUENCES]) for example in examples])
        ends = np.stack([counts.cumsum() - counts, counts.cumsum() - 1], axis=1)
        margins = [self._margin + float(example.get(MARGIN, 0)) for example in examples]
        return self._head.collate(sequences) | {"ends": torch.from_numpy(ends), MARGIN: torch.tensor(margins)}

    def predict(self, network: Network, batch: Batch) -> torch.Tensor:
        rewards = self._head.outputs(network, batch)
        return rewards.index_select(0, batch["ends"].flatten()).view(-1, 2)

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, rejected = self.predict(network, batch).unbind(dim=1)
        return -functional.logsigmoid(chosen - rejected - batch[MARGIN]).sum(), (chosen - rejected)[:, None]

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        return ranking_scores(outcomes)
