"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024).

An answer's reward is held against a baseline: how much likelier the model has made answers to prompts that they were
not written for. That is a mean over the step's whole batch, so a pass without gradients finds it first.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from orchestrator.data.examples import SEQUENCES, Example, Examples
from orchestrator.models.network import Network
from orchestrator.spec.task_keys import KtoKeys
from orchestrator.tasks.answers import Answers
from orchestrator.tasks.base import Batch, PerExample, ReferenceModel, WholeBatch, labels_of
from orchestrator.tasks.correlation import ranks

_REFERENCE = "reference-of-own-answer"
_MISMATCHED = "reference-of-other-answer"


class KtoObjective(PerExample):
    """An outcome is whether the answer is good, and its reward."""

    def __init__(self, keys: KtoKeys, config: PreTrainedConfig, packing: bool = False) -> None:
        self._keys = keys
        self._answers = Answers(config, packing)
        self._baseline = 0.0

    def before_training(self, reference: ReferenceModel) -> None:
        reference.add_column(_REFERENCE, self._answers.log_probabilities, width=1)
        reference.add_column(_MISMATCHED, self._answers.log_probabilities, width=1, view=mismatched)

    def before_batch(self, batch: WholeBatch) -> None:
        log_ratios = batch.compute(self._answers.log_probabilities, mismatched) - batch.column(_MISMATCHED)
        self._baseline = max(0.0, float(log_ratios.mean()))

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Dry runs and trials of plans have no reference, and need none."""
        reference = np.nan_to_num([example.get(_REFERENCE, (0.0,)) for example in examples])
        own = {_REFERENCE: torch.tensor(reference, dtype=torch.float32), "are_good": labels_of(examples) == 1}
        return self._answers.collate(examples) | own

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        keys, are_good = self._keys, batch["are_good"]
        log_ratios = (self._answers.log_probabilities(network, batch) - batch[_REFERENCE])[:, 0]
        gains = keys.beta * (log_ratios - self._baseline)
        if_good = (keys.desirable_weight or 1) * (-gains).sigmoid()
        if_bad = (keys.undesirable_weight or 1) * gains.sigmoid()
        outcomes = torch.stack([are_good.float(), keys.beta * log_ratios], dim=1)
        return torch.where(are_good, if_good, if_bad).sum(), outcomes

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        """The accuracy is over all pairs of a good and a bad answer, which makes it the area under the ROC curve."""
        are_good, rewards = outcomes[:, 0] == 1, outcomes[:, 1]
        good, bad = are_good.sum(), (~are_good).sum()
        if not (good and bad):
            return {"accuracy": float("nan"), "reward_margin": float("nan")}
        wins = ranks(rewards)[are_good].sum() - good * (good + 1) / 2
        margin = rewards[are_good].mean() - rewards[~are_good].mean()
        return {"accuracy": float(wins / (good * bad)), "reward_margin": float(margin)}


def mismatched(examples: Examples, indices: Sequence[int]) -> list[Example]:
    """Gives each prompt the answer of another example. It is always the same, so that the reference is scored once."""
    partners = partners_among(len(examples))
    longest = int(examples.sizes.length.max())
    return [_with_answer_of(examples[int(partners[index])], examples[index], longest) for index in indices]


@lru_cache(maxsize=8)
def partners_among(count: int) -> np.ndarray:
    """Draws one cycle through all examples. Neighbours would not do, as they often answer the same prompt."""
    cycle = np.random.RandomState(0).permutation(count)
    partners = np.empty(count, np.int64)
    partners[cycle] = np.roll(cycle, 1)
    return partners


def _with_answer_of(other: Example, example: Example, longest: int) -> Example:
    """The answer is cut where it would make an example longer than any that the plan was made for."""
    if "target_ids" in example:
        return {**other, "input_ids": example["input_ids"]}
    prompt, answer = int(example["trained"].argmax()), int(other["trained"].argmax())
    arrays = {
        name: np.concatenate([example[name][:prompt], other[name][answer:]])[:longest]
        for name in ("input_ids", "trained")
    }
    return {**other, **arrays, SEQUENCES: np.array([len(arrays["input_ids"])])}
