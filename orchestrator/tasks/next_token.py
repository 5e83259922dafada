"""Cross-entropy on the trained tokens: the objective of language modelling, with or without a loss mask."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutput

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.tasks.base import LENGTHS, Batch, Objective, end_to_end, packed, padded, padded_inputs, true_positions


class NextToken(Objective):
    """Its batches have `targets` and `positions`, both [trained tokens]. A position is the index, among the flattened
    hidden states, of the one that predicts the target."""

    @abstractmethod
    def hidden_states(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns [rows, length, hidden]."""

    def token_scores(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns the log-probability of each target, as [trained tokens]."""
        return self._scores(network, batch, summed=False)

    def loss_sum(self, network: Network, batch: Batch) -> torch.Tensor:
        return -self._scores(network, batch, summed=True)

    def _scores(self, network: Network, batch: Batch, summed: bool) -> torch.Tensor:
        hidden = self.hidden_states(network, batch).flatten(0, 1).index_select(0, batch["positions"])
        return network.scorer(hidden, batch["targets"], summed=summed)


def next_token(config: PreTrainedConfig, packing: bool = False) -> NextToken:
    if config.is_encoder_decoder:
        return EncoderDecoder()
    if packing:
        return PackedDecoder()
    return DecoderOnly()


class DecoderOnly(NextToken):
    def collate(self, examples: Sequence[Example]) -> Batch:
        # Padding is on the right, where a causal model cannot see it, so no attention mask is needed.
        tokens = padded([example["input_ids"] for example in examples])
        trained = true_positions(padded([example["trained"] for example in examples]))
        return {"input_ids": tokens, "positions": trained - 1, "targets": tokens.flatten()[trained]}

    def hidden_states(self, network: Network, batch: Batch) -> torch.Tensor:
        return network.hidden_states(input_ids=batch["input_ids"])

    def prompt_and_answer(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """The answer is the first run of trained tokens."""
        tokens, trained = example["input_ids"], example["trained"]
        start = int(trained.argmax())
        return tokens[:start], tokens[start:][np.logical_and.accumulate(trained[start:])]


class PackedDecoder(DecoderOnly):
    def collate(self, examples: Sequence[Example]) -> Batch:
        """An example's first token is never trained, so none is predicted from the example before."""
        batch = packed([example["input_ids"] for example in examples])
        trained = true_positions(end_to_end([example["trained"] for example in examples]))
        return batch | {"positions": trained - 1, "targets": batch["input_ids"].flatten()[trained]}

    def hidden_states(self, network: Network, batch: Batch) -> torch.Tensor:
        return network.packed_hidden_states(batch["input_ids"], batch[LENGTHS])

    def _scores(self, network: Network, batch: Batch, summed: bool) -> torch.Tensor:
        """Workers that share a row each score the targets that their own part of it predicts."""
        group = network.sequence_group
        if group.size == 1:
            return super()._scores(network, batch, summed)
        hidden = network.own_hidden_states(batch["input_ids"], batch[LENGTHS])[0]
        own, places = group.own_positions(batch["positions"], len(hidden))
        hidden = hidden.index_select(0, places)
        scores = network.scorer(hidden, batch["targets"][own], summed=summed)
        if not summed:
            scores = scores.new_zeros(len(batch["targets"])).index_copy(0, own, scores)
        return group.summed(scores)


class EncoderDecoder(NextToken):
    def collate(self, examples: Sequence[Example]) -> Batch:
        target = padded_inputs([example["target_ids"] for example in examples])
        positions = true_positions(target["attention_mask"])
        return {
            **padded_inputs([example["input_ids"] for example in examples]),
            "target_ids": target["input_ids"],
            "positions": positions,
            "targets": target["input_ids"].flatten()[positions],
        }

    def hidden_states(self, network: Network, batch: Batch) -> torch.Tensor:
        """Where targets share a source, `source_indices` says which each has, and the encoder reads it only once."""
        decoder_input = batch["target_ids"].roll(1, dims=1)
        decoder_input[:, 0] = network.model.config.decoder_start_token_id
        source = {name: batch[name] for name in ("input_ids", "attention_mask")}
        if "source_indices" in batch:
            indices = batch["source_indices"]  # [targets]
            encoded = network.model.get_encoder()(**source).last_hidden_state.index_select(0, indices)
            source = {"attention_mask": batch["attention_mask"][indices], "encoder_outputs": BaseModelOutput(encoded)}
        return network.hidden_states(decoder_input_ids=decoder_input, **source)

    def prompt_and_answer(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        return example["input_ids"], example["target_ids"]
