"""Direct preference optimisation (Rafailov et al., 2023), against log-probabilities that were stored beforehand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.spec.task_kinds import DpoKeys
from orchestrator.tasks.answers import Answers
from orchestrator.tasks.base import Batch, PerExample, ReferenceModel

_REFERENCE = "reference"


class DpoObjective(PerExample):
    """An outcome is the reward margin: the reward of the chosen answer less that of the rejected one."""

    def __init__(self, keys: DpoKeys, config: PreTrainedConfig, packing: bool = False) -> None:
        self._beta = keys.beta
        self._answers = Answers(config, packing)

    def before_training(self, reference: ReferenceModel) -> None:
        reference.add_column(_REFERENCE, self.log_probabilities, width=2)

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Dry runs and trials of plans have no reference, and need none."""
        reference = np.nan_to_num([example.get(_REFERENCE, (0.0, 0.0)) for example in examples])
        return self._answers.collate(examples) | {_REFERENCE: torch.tensor(reference, dtype=torch.float32)}

    def log_probabilities(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns those of the chosen and of the rejected answer, as [examples, 2]."""
        return self._answers.summed(self._answers.token_scores(network, batch), batch)

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        rewards = (self.log_probabilities(network, batch) - batch[_REFERENCE]) * self._beta
        chosen, rejected = rewards.unbind(dim=1)
        margins = chosen - rejected
        return -functional.logsigmoid(margins).sum(), margins[:, None]

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        """A tie, as before training, counts half."""
        return {"accuracy": float(np.mean(np.sign(outcomes) + 1) / 2), "reward_margin": float(outcomes.mean())}

    def prompt_and_answer(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        return self._answers.prompts_and_answers(example)[0]
