"""A task of the user's, as the engine sees it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from orchestrator.data.examples import Example
from orchestrator.models.network import Network
from orchestrator.spec.errors import JobError
from orchestrator.spec.extensions import describe_fault
from orchestrator.spec.job import Job
from orchestrator.tasks.base import ROW, Batch, Objective, packed, padded_inputs, true_positions
from orchestrator.tasks.custom.interface import users_task
from orchestrator.tasks.sequence_head import SequenceHead

_FOR_THE_MODEL = "model: "
"""Begins the keys of the model's own inputs, which differ from plan to plan and are hidden from the user's code."""


class TokenStates:
    """Gives the same hidden state for each token whether the sequences are padded or packed."""

    def __init__(self, packing: bool) -> None:
        self._packing = packing

    def collate(self, sequences: Sequence[np.ndarray]) -> Batch:
        if self._packing:
            return packed(sequences)
        inputs = padded_inputs(sequences)
        return {"input_ids": inputs["input_ids"], "positions": true_positions(inputs["attention_mask"])}

    def outputs(self, network: Network, batch: Batch) -> torch.Tensor:
        """Returns [tokens, hidden]."""
        if self._packing:
            return network.packed_hidden_states(batch[ROW])
        return network.hidden_states(input_ids=batch["input_ids"]).flatten(0, 1).index_select(0, batch["positions"])


class CustomObjective(Objective):
    """Runs the model for a task that has a head or packs, so that the user's code is the same under every plan."""

    def __init__(self, job: Job, config: PreTrainedConfig, packing: bool) -> None:
        self._kind = job.task_kind
        self._imports = job.imports
        self._task = users_task(job.task, job.imports)
        self._forward: SequenceHead | TokenStates | None = None
        if self._kind.head:
            self._forward = SequenceHead(config, packing)
        elif self._kind.supports_packing:
            self._forward = TokenStates(packing)

    def collate(self, examples: Sequence[Example]) -> Batch:
        sequences = [example["input_ids"] for example in examples]
        batch = {name: self._joined([example[name] for example in examples]) for name in examples[0]}
        if self._kind.supports_packing:
            lengths = torch.tensor([len(ids) for ids in sequences])
            batch["example_ids"] = torch.arange(len(examples)).repeat_interleave(lengths)
        else:
            batch |= padded_inputs(sequences)
        if self._forward:
            for name, tensor in self._forward.collate(sequences).items():
                batch[name if name == ROW else _FOR_THE_MODEL + name] = tensor
        return batch

    def loss_sum(self, network: Network, batch: Batch) -> torch.Tensor:
        return self._loss_sum(network, self._users_batch(network, batch))

    def assess(self, network: Network, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        users_batch = self._users_batch(network, batch)
        loss = self._loss_sum(network, users_batch)
        if not self._kind.scores:
            return loss, None
        examples = len(batch[ROW].lengths) if ROW in batch else len(self._model_inputs(batch)["input_ids"])
        outcomes = self._task.outcomes(network, users_batch)
        if not isinstance(outcomes, torch.Tensor) or outcomes.dim() not in (1, 2) or len(outcomes) != examples:
            raise JobError(
                f"outcomes of the task '{self._kind.name}' must give a tensor with a number, or a row of numbers, for "
                f"each of the batch's {examples} examples."
            )
        return loss, outcomes.float().reshape(examples, -1)

    def scores(self, outcomes: np.ndarray) -> dict[str, Any]:
        if not self._kind.scores:
            return {}
        try:
            scores = {name: float(value) for name, value in self._task.scores(outcomes).items()}
        except Exception as error:
            fault = describe_fault(error, self._imports)
            raise JobError(f"scores of the task '{self._kind.name}' gave no dict of numbers: {fault}") from None
        if scores.keys() != self._kind.scores.keys():
            raise JobError(
                f"scores of the task '{self._kind.name}' gave {sorted(scores)}, and the task is registered with "
                f"{sorted(self._kind.scores)}. Make them agree."
            )
        return scores

    def predict(self, network: Network, batch: Batch) -> torch.Tensor:
        return self._users_batch(network, batch)["outputs"]

    def _loss_sum(self, network: Network, users_batch: Batch) -> torch.Tensor:
        loss = self._task.loss_sum(network, users_batch)
        if not isinstance(loss, torch.Tensor) or loss.dim():
            name = self._kind.name
            raise JobError(f"loss_sum of the task '{name}' must give a tensor of one number. End it with .sum().")
        return loss.float()

    def _users_batch(self, network: Network, batch: Batch) -> Batch:
        """Puts the model's outputs in the place of its inputs."""
        if self._forward is None:
            return batch
        own = {name: batch[name] for name in batch if name != ROW and not name.startswith(_FOR_THE_MODEL)}
        key = "outputs" if self._kind.head else "hidden_states"
        return own | {key: self._forward.outputs(network, self._model_inputs(batch))}

    def _model_inputs(self, batch: Batch) -> Batch:
        if self._forward is None:
            return batch
        names = [name for name in batch if name == ROW or name.startswith(_FOR_THE_MODEL)]
        return {name.removeprefix(_FOR_THE_MODEL): batch[name] for name in names}

    def _joined(self, arrays: list[np.ndarray]) -> torch.Tensor:
        """Makes one tensor of what each example has under one key."""
        dtype = torch.long if arrays[0].dtype.kind == "i" else None
        tensors = [torch.tensor(array, dtype=dtype) for array in arrays]
        if arrays[0].ndim == 0:
            return torch.stack(tensors)
        if self._kind.supports_packing:
            return torch.cat(tensors)
        return pad_sequence(tensors, batch_first=True)
