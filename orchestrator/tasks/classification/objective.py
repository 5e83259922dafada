"""Cross-entropy over a head's outputs, and the scores of a classifier."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.tasks.base import Batch, Labelling, PerExample, labels_of
from orchestrator.tasks.classification.encoder import LABEL_IDS
from orchestrator.tasks.sequence_head import SequenceHead


class ClassificationObjective(Labelling):
    def __init__(self, config: PreTrainedConfig, packing: bool = False) -> None:
        self._labels = _labels_in(config)
        self._head = SequenceHead(config, packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self._head.collate([example["input_ids"] for example in examples]) | {"labels": labels_of(examples)}

    def logits(self, network: Network, batch: Batch) -> torch.Tensor:
        return self._head.outputs(network, batch)

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.logits(network, batch)
        loss = functional.cross_entropy(logits, batch["labels"], reduction="sum")
        return loss, torch.stack([batch["labels"], logits.argmax(dim=1)], dim=1)

    def wording(self, example: Example) -> tuple[np.ndarray, Sequence[str]]:
        return example["input_ids"], self._labels

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        right, predicted = outcomes.astype(int).T
        counts = (np.bincount(it, minlength=len(self._labels)) for it in (right, predicted, right[right == predicted]))
        classes = _class_scores(self._labels, *counts)
        confusion: dict[str, dict[str, int]] = {}
        for (label, prediction), count in sorted(Counter(zip(right, predicted, strict=True)).items()):
            confusion.setdefault(self._labels[label], {})[self._labels[prediction]] = count
        return super().scores(outcomes) | {"macro_f1": _macro_f1(classes), "classes": classes, "confusion": confusion}


class MultiLabelObjective(PerExample):
    """Each label is a question of its own. An outcome has, for each, 2 if the row has it, plus 1 if it is predicted."""

    def __init__(self, config: PreTrainedConfig, packing: bool = False) -> None:
        self._labels = _labels_in(config)
        self._head = SequenceHead(config, packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        marks = np.zeros((len(examples), len(self._labels)), np.float32)
        for row, example in zip(marks, examples, strict=True):
            row[example.get(LABEL_IDS, [])] = 1  # the planner's examples have none
        return self._head.collate([example["input_ids"] for example in examples]) | {"marks": torch.from_numpy(marks)}

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self._head.outputs(network, batch)
        loss = functional.binary_cross_entropy_with_logits(logits, batch["marks"], reduction="sum") / len(self._labels)
        return loss, (2 * batch["marks"] + (logits > 0)).to(torch.int8)

    def predict(self, network: Network, batch: Batch) -> torch.Tensor:
        return self._head.outputs(network, batch).sigmoid()

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        right, predicted = outcomes >= 2, outcomes % 2 == 1
        support, predictions, true_positives = (it.sum(axis=0) for it in (right, predicted, right & predicted))
        classes = _class_scores(self._labels, support, predictions, true_positives)
        return {
            "micro_f1": float(2 * true_positives.sum() / max(support.sum() + predictions.sum(), 1)),
            "macro_f1": _macro_f1(classes),
            "accuracy": float((right == predicted).all(axis=1).mean()),
            "classes": classes,
        }


def _labels_in(config: PreTrainedConfig) -> list[str]:
    return [config.id2label[number] for number in range(config.num_labels)]


def _class_scores(
    labels: list[str], support: np.ndarray, predictions: np.ndarray, true_positives: np.ndarray
) -> dict[str, dict[str, float]]:
    """Scores each label that is right or predicted for some row. The arrays have a count for each label."""
    classes = {}
    for label in np.flatnonzero(support + predictions):
        classes[labels[label]] = {
            "precision": float(true_positives[label] / max(predictions[label], 1)),
            "recall": float(true_positives[label] / max(support[label], 1)),
            "f1": float(2 * true_positives[label] / (support[label] + predictions[label])),
            "rows": int(support[label]),
        }
    return classes


def _macro_f1(classes: dict[str, dict[str, float]]) -> float:
    return float(np.mean([scores["f1"] for scores in classes.values()] or [0.0]))
