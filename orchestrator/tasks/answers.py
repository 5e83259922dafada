"""Scoring each of a prompt's several answers, such as the choices of a question or a preference pair."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedConfig

from orchestrator.data.examples import SEQUENCES, Example
from orchestrator.models.network import Network
from orchestrator.tasks.base import Batch, padded_inputs, true_positions
from orchestrator.tasks.next_token import next_token


class Answers:
    def __init__(self, config: PreTrainedConfig, packing: bool = False) -> None:
        self._next_token = next_token(config, packing)
        self._is_encoder_decoder = config.is_encoder_decoder

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Makes a sequence of each answer, and adds two masks, each with the indices of its true entries.

        `token_mask` is [answers, most trained tokens], and `answer_mask` is [examples, most answers].
        """
        answers = [answer for example in examples for answer in self._split(example)]
        batch = self._next_token.collate(answers)
        token_counts = torch.tensor([self._trained_tokens(answer) for answer in answers])
        batch["token_mask"] = _mask_of(token_counts)
        batch["token_indices"] = true_positions(batch["token_mask"])
        answer_counts = torch.tensor([len(example[SEQUENCES]) for example in examples])
        batch["answer_mask"] = _mask_of(answer_counts)
        batch["answer_indices"] = true_positions(batch["answer_mask"])
        if self._is_encoder_decoder:
            batch |= padded_inputs([example["input_ids"] for example in examples])
            batch["source_indices"] = torch.arange(len(examples)).repeat_interleave(answer_counts)
        return batch

    def token_scores(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns the log-probability of each trained token of all answers, as [trained tokens]."""
        return self._next_token.token_scores(network, batch)

    def log_probabilities(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns that of each whole answer, as [examples, most answers]."""
        return self.summed(self.token_scores(network, batch), batch)

    def summed(self, token_values: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Sums [trained tokens] over each answer, into [examples, most answers]. A missing answer has 0."""
        answer_sums = _scattered(token_values, batch["token_indices"], batch["token_mask"]).sum(dim=1)
        return _scattered(answer_sums, batch["answer_indices"], batch["answer_mask"])

    def prompts_and_answers(self, example: Example) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self._next_token.prompt_and_answer(answer) for answer in self._split(example)]

    def _trained_tokens(self, answer: Example) -> int:
        if self._is_encoder_decoder:
            return len(answer["target_ids"])
        return int(answer["trained"].sum())

    def _split(self, example: Example) -> list[Example]:
        """Returns an example for each of its answers."""
        edges = np.cumsum(example[SEQUENCES])[:-1]
        if self._is_encoder_decoder:
            return [{**example, "target_ids": ids} for ids in np.split(example["target_ids"], edges)]
        parts = zip(np.split(example["input_ids"], edges), np.split(example["trained"], edges), strict=True)
        return [{"input_ids": ids, "trained": trained} for ids, trained in parts]


def _mask_of(counts: torch.Tensor) -> torch.Tensor:
    """Returns [len(counts), largest count], in which each row begins with that many true entries."""
    return torch.arange(int(counts.max())) < counts[:, None]


def _scattered(values: torch.Tensor, indices: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Puts the values where the mask is true, and zeros elsewhere."""
    return values.new_zeros(mask.numel()).index_copy(0, indices, values).view(mask.shape)
