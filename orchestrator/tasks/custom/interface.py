"""The class that a task of the user's derives from. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.spec.errors import JobError
from orchestrator.spec.extensions import Code, describe_fault, registered_task
from orchestrator.spec.task import TaskSpec
from orchestrator.spec.task_keys import CustomKeys

if TYPE_CHECKING:
    import numpy as np
    import torch
    from transformers import PreTrainedTokenizerBase

    from orchestrator.models.network import Network


class Task(ABC):
    """The base of a task that `register_task` names. `task.options` are its keyword arguments."""

    @abstractmethod
    def encode(self, row: dict[str, Any], tokenizer: "PreTrainedTokenizerBase") -> Mapping[str, Any]:
        """Returns one example: `input_ids`, and any other numbers or lists of numbers.

        `weight` is the example's share in the loss's denominator, by default 1. `target_ids` are what an
        encoder-decoder model's decoder reads. Keys that end in `_ids` stay whole numbers; the others become floats.
        """

    @abstractmethod
    def loss_sum(self, network: "Network", batch: dict[str, "torch.Tensor"]) -> "torch.Tensor":
        """Returns the sum over the batch's examples, never their mean.

        Numbers are [examples]. Lists are [examples, longest], padded with zeros on the right, and `attention_mask` has
        a 1 for each of the `input_ids`.

        In a task that is registered with `packing=True`, lists are joined end to end instead, as [tokens], and
        `example_ids` has the index of each token's example. `hidden_states`, [tokens, hidden], is what the model gives
        its head. In one that is registered with a `head`, `outputs` is [examples, outputs], and takes its place.
        """

    def outcomes(self, network: "Network", batch: dict[str, "torch.Tensor"]) -> "torch.Tensor":
        """Returns what `scores` needs to know of each example, as [examples] or [examples, numbers]."""
        raise NotImplementedError

    def scores(self, outcomes: "np.ndarray") -> Mapping[str, float]:
        """Returns each score that `register_task` was told of, from an evaluation's [examples, numbers]."""
        raise NotImplementedError


def users_task(spec: TaskSpec, imports: Sequence[Code]) -> Task:
    """Creates the task from `task.options`."""
    registered = registered_task(spec.type, imports)
    try:
        task = registered.create(**spec.read(CustomKeys).options or {})
    except Exception as error:
        fault = describe_fault(error, imports)
        raise JobError(f"the task '{spec.type}' cannot be made from task.options: {fault}") from None
    if not isinstance(task, Task):
        raise JobError(f"the task '{spec.type}' is no subclass of orchestrator.Task. Make it one.")
    for method in ("outcomes", "scores"):
        if registered.kind.scores and getattr(type(task), method) is getattr(Task, method):
            raise JobError(f"the task '{spec.type}' is registered with scores, and has no method {method}. Add it.")
    return task
