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
from orchestrator.tasks.base import Batch, Labelling, labels_of
from orchestrator.tasks.sequence_head import SequenceHead


class ClassificationObjective(Labelling):
    def __init__(self, config: PreTrainedConfig, packing: bool = False) -> None:
        self._labels: list[str] = [config.id2label[number] for number in range(config.num_labels)]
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
        classes = self._class_scores(right, predicted)
        macro_f1 = float(np.mean([scores["f1"] for scores in classes.values()]))
        confusion: dict[str, dict[str, int]] = {}
        for (label, prediction), count in sorted(Counter(zip(right, predicted, strict=True)).items()):
            confusion.setdefault(self._labels[label], {})[self._labels[prediction]] = count
        return super().scores(outcomes) | {"macro_f1": macro_f1, "classes": classes, "confusion": confusion}

    def _class_scores(self, right: np.ndarray, predicted: np.ndarray) -> dict[str, dict[str, float]]:
        """Scores each label that is right or predicted for some row."""
        support = np.bincount(right, minlength=len(self._labels))
        predictions = np.bincount(predicted, minlength=len(self._labels))
        true_positives = np.bincount(right[right == predicted], minlength=len(self._labels))
        classes = {}
        for label in np.flatnonzero(support + predictions):
            classes[self._labels[label]] = {
                "precision": float(true_positives[label] / max(predictions[label], 1)),
                "recall": float(true_positives[label] / max(support[label], 1)),
                "f1": float(2 * true_positives[label] / (support[label] + predictions[label])),
                "rows": int(support[label]),
            }
        return classes
