"""Rank classification, with the three losses of T-Few (Liu et al., 2022)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.spec.task_keys import MultipleChoiceKeys
from orchestrator.tasks.answers import Answers
from orchestrator.tasks.base import Batch, Labelling, labels_of

_UNLIKELIHOOD_FLOOR = 0.01


class MultipleChoiceObjective(Labelling):
    def __init__(self, keys: MultipleChoiceKeys, config: PreTrainedConfig, packing: bool = False) -> None:
        self._keys = keys
        self._answers = Answers(config, packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self._answers.collate(examples) | {"labels": labels_of(examples)}

    def logits(self, network: Network, batch: Batch) -> torch.Tensor:
        return self._likelihoods(self._answers.token_scores(network, batch), batch)[0]

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each loss is a mean within its example, so that it does not depend on the rest of the batch."""
        labels = batch["labels"]  # [examples]
        token_scores = self._answers.token_scores(network, batch)  # [trained tokens]
        likelihoods, lengths = self._likelihoods(token_scores, batch)  # both [examples, choices]
        is_wrong = torch.arange(lengths.shape[1], device=labels.device) != labels[:, None]
        unlikelihoods = self._answers.summed(-torch.log(1 - token_scores.exp() + _UNLIKELIHOOD_FLOOR), batch)

        lm_loss = -likelihoods.gather(1, labels[:, None]).sum()
        unlikelihood_loss = ((unlikelihoods * is_wrong).sum(dim=1) / (lengths * is_wrong).sum(dim=1)).sum()
        choice_loss = functional.cross_entropy(likelihoods, labels, reduction="sum")
        weighted = [
            lm_loss * self._keys.lm_weight,
            unlikelihood_loss * self._keys.unlikelihood_weight,
            choice_loss * self._keys.choice_weight,
        ]
        return torch.stack(weighted).sum(), torch.stack([labels, likelihoods.argmax(dim=1)], dim=1)

    def wording(self, example: Example) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        prompts, choices = zip(*self._answers.prompts_and_answers(example), strict=True)
        return prompts[0], choices

    def _likelihoods(self, token_scores: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each choice's mean log-probability of a token, and its number of tokens: [examples, choices]."""
        lengths = self._answers.summed(torch.ones_like(token_scores), batch)
        means = self._answers.summed(token_scores, batch) / lengths.clamp(min=1)
        return means.masked_fill(~batch["answer_mask"], -torch.inf), lengths
