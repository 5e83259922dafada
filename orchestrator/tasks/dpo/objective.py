"""Losses on preference pairs. Those with a reference model use log-probabilities that were stored beforehand.

`sigmoid` is DPO (Rafailov et al., 2023), `ipo` is from Azar et al. (2023), `hinge` from Liu et al. (2023), `simpo`
from Meng et al. (2024) and `orpo` from Hong et al. (2024).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.spec.task_keys import DpoKeys
from orchestrator.tasks.answers import Answers
from orchestrator.tasks.base import Batch, PerExample, ReferenceModel, ranking_scores

_REFERENCE = "reference"
_NEAREST_TO_CERTAIN = -1e-7  # the odds of a certain answer are infinite


class DpoObjective(PerExample):
    """An outcome is the reward margin: the reward of the chosen answer less that of the rejected one."""

    def __init__(self, keys: DpoKeys, config: PreTrainedConfig, packing: bool = False) -> None:
        self._keys = keys
        self._answers = Answers(config, packing)

    def before_training(self, reference: ReferenceModel) -> None:
        if self._keys.needs_reference:
            reference.add_column(_REFERENCE, self._answers.log_probabilities, width=2)

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Dry runs and trials of plans have no reference, and need none."""
        reference = np.nan_to_num([example.get(_REFERENCE, (0.0, 0.0)) for example in examples])
        return self._answers.collate(examples) | {_REFERENCE: torch.tensor(reference, dtype=torch.float32)}

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        keys = self._keys
        sums = self._answers.log_probabilities(network, batch)  # [pairs, chosen and rejected], as are the next two
        lengths = batch["token_mask"].sum(dim=1).view_as(sums)
        log_ratios = sums - batch[_REFERENCE]
        if keys.loss in ("ipo", "simpo", "orpo"):
            log_ratios = log_ratios / lengths
        margins = keys.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        losses = self._losses(margins, log_ratios) - keys.sft_weight * sums[:, 0] / lengths[:, 0]
        return losses.sum(), margins[:, None]

    def _losses(self, margins: torch.Tensor, log_ratios: torch.Tensor) -> torch.Tensor:
        keys = self._keys
        if keys.loss == "hinge":
            return functional.relu(1 - margins)
        if keys.loss == "ipo":
            return ((margins - 0.5) / keys.beta).square()
        if keys.loss == "orpo":  # without a reference, the log-ratios are mean log-probabilities
            log_odds = log_ratios - (-log_ratios.clamp(max=_NEAREST_TO_CERTAIN).expm1()).log()
            return -keys.beta * functional.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        logits = margins - keys.margin
        return -torch.lerp(functional.logsigmoid(logits), functional.logsigmoid(-logits), keys.label_smoothing)

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        return ranking_scores(outcomes)

    def prompt_and_answer(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        return self._answers.prompts_and_answers(example)[0]
