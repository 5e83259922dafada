"""The loss that is trained on: the task's own, plus a mixture's balancing loss where the model's config asks for it.

An example's balancing loss counts with the weight that the example has in the task's loss. The sum over examples is
then the same however a batch is split. Evaluation reports the task's loss alone.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from orchestrator.data.examples import Example, sequences_of
from orchestrator.models.experts.balancing import balancing_loss_of
from orchestrator.models.network import Network
from orchestrator.models.packed import to_device
from orchestrator.tasks.base import ROW, Batch, Objective, end_to_end, padded

_EXAMPLE_OF_TOKEN = "example of each token"
_EXAMPLE_WEIGHTS = "weight of each example"


def training_batch(task: Objective, network: Network, examples: Sequence[Example], weights: Iterable[int]) -> Batch:
    """Collates a micro-batch for `training_loss_sum`. `weights` are the examples' own, by `Objective.weight`."""
    batch = task.collate(examples)
    if balancing_loss_of(network.model) is None:
        return batch
    rows = [np.full(len(ids), number) for number, example in enumerate(examples) for ids in sequences_of(example)]
    example_of_token = end_to_end(rows) if ROW in batch else padded(rows, filling=len(examples))
    example_weights = torch.tensor(list(weights), dtype=torch.float32)
    return batch | {_EXAMPLE_OF_TOKEN: example_of_token, _EXAMPLE_WEIGHTS: example_weights}


def training_loss_sum(task: Objective, network: Network, batch: Batch) -> torch.Tensor:
    balancing = balancing_loss_of(network.model)
    if balancing is None:
        return task.loss_sum(network, batch)
    batch = dict(batch)
    weights = batch.pop(_EXAMPLE_WEIGHTS)
    group = network.sequence_group
    example_of_token = group.own_part(batch.pop(_EXAMPLE_OF_TOKEN), filling=len(weights))
    places = None
    if ROW in batch and batch[ROW].tree:
        places = to_device(batch[ROW].tree.places, weights.device)
    with balancing.counting(example_of_token, len(weights), places) as counts:
        loss_sum = task.loss_sum(network, batch)
    return loss_sum + counts.losses(group.summed) @ weights
