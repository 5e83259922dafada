"""Running a model whose head gives a few numbers for each whole sequence, as a classifier's does."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedConfig

from orchestrator.models.network import Network
from orchestrator.tasks.base import ROW, Batch, packed, padded_inputs


class SequenceHead:
    """Gives the same outputs whether the sequences are padded or packed."""

    def __init__(self, config: PreTrainedConfig, packing: bool) -> None:
        self._pad_token = config.get_text_config().pad_token_id
        self._packing = packing

    def collate(self, sequences: Sequence[np.ndarray]) -> Batch:
        """A decoder's head reads the last token that is not the padding token, here as in plain transformers."""
        if not self._packing:
            return padded_inputs(sequences, filling=self._pad_token)
        starts = np.cumsum([0, *map(len, sequences[:-1])])
        last_tokens = [(np.arange(len(ids)) * (ids != self._pad_token)).argmax() for ids in sequences]
        return packed(sequences, read=starts + last_tokens)

    def outputs(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns [sequences, outputs], in fp32."""
        if not self._packing:
            return network.class_logits(batch["input_ids"], batch["attention_mask"])
        return network.model.score(network.packed_hidden_states(batch[ROW])).float()
