"""What an optimizer's module declares, and the one interface through which a backend uses it."""

import importlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from orchestrator.models.families.table import NO_WEIGHT_DECAY
from orchestrator.spec.errors import RunError
from orchestrator.spec.optimizers import OptimizerSpec
from orchestrator.spec.train import TrainSpec

Build = Callable[[Mapping[str, torch.Tensor], TrainSpec], list[torch.optim.Optimizer]]
"""Makes torch optimizers that between them update each of the named tensors once. ZeRO can take only one."""

_STEP = "step"  # torch's name for the number of updates, which a checkpoint keeps in its `Progress`
_MASTER_BYTES = 4
_EMBEDDINGS_AND_HEADS = re.compile(
    r"embed|(^|\.)(wte|wpe|shared|relative_attention_bias|lm_head|score|classifier|classification_head)\.|token_rows"
)


class StateTensor(NamedTuple):
    """One tensor that an optimizer keeps for a parameter."""

    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] | None = None
    """None if it has one element for each of the parameter's. Only such state can follow a flat shard."""

    @property
    def is_elementwise(self) -> bool:
        return self.shape is None

    def elements(self, parameter_shape: torch.Size) -> int:
        return math.prod(parameter_shape if self.shape is None else self.shape)


class OffloadKernel(NamedTuple):
    """A faster way to make the same update in the host's RAM. It is used where it passes its self-check."""

    name: str
    build: Build
    fault: Callable[[], str | None]


@dataclass(frozen=True)
class UpdateRule:
    """Steps with zero gradient and zero learning rate must create all the state, and otherwise change nothing."""

    build: Build
    state: Callable[[str, torch.Size], Mapping[str, StateTensor]]
    """The state of a parameter of this name and shape, by its keys in `torch.optim.Optimizer.state`."""
    not_saved: tuple[str, ...] = ()
    """Keys of the state that no checkpoint needs, as they are constants or are computed anew at each step."""
    gradient_copies: int = 0
    """How many temporary copies of a parameter's gradient its update takes."""
    offload_kernel: Callable[[], OffloadKernel | None] | None = None
    """Gives the kernel, if it is installed."""

    def state_bytes(self, model: nn.Module) -> int:
        """Counts the state of all trainable parameters. The model needs no weights."""
        return sum(self.state_bytes_of_each(model))

    def state_bytes_of_each(self, model: nn.Module) -> tuple[int, ...]:
        return tuple(
            sum(
                tensor.elements(weight.shape) * tensor.dtype.itemsize
                for tensor in self.state(name, weight.shape).values()
            )
            for name, weight in model.named_parameters()
            if weight.requires_grad
        )

    def checkpoint_bytes(self, model: nn.Module) -> int:
        """A checkpoint holds an fp32 master of each trainable parameter, and its state."""
        trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        return _MASTER_BYTES * trainable + self.state_bytes(model)


def update_rule_of(optimizer: OptimizerSpec) -> UpdateRule:
    return importlib.import_module(optimizer.kind.module).UPDATE_RULE


def is_embedding_or_head(name: str) -> bool:
    """Tells whether the parameter of this name has a row for each token, position or label."""
    return bool(_EMBEDDINGS_AND_HEADS.search(name))


def is_weight_matrix(name: str, shape: torch.Size) -> bool:
    return sum(extent > 1 for extent in shape) > 1 and not name.endswith(NO_WEIGHT_DECAY)


def weight_decay_groups(tensors: Mapping[str, torch.Tensor], weight_decay: float) -> list[dict[str, Any]]:
    """Makes torch's parameter groups, in which only matrices decay."""
    by_decay: dict[float, list[torch.Tensor]] = {}
    for name, tensor in tensors.items():
        shape = getattr(tensor, "ds_shape", tensor.shape)  # one that ZeRO-3 has sharded looks empty
        decay = weight_decay if is_weight_matrix(name, shape) else 0.0
        by_decay.setdefault(decay, []).append(tensor)
    return [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]


class Optimizer:
    """The job's optimizer, which may be made of several of torch's. It hands out only state that was declared."""

    def __init__(self, train: TrainSpec, tensors: Mapping[str, torch.Tensor], build: Build | None = None) -> None:
        """`build` takes the place of the update rule's own."""
        self._title = train.optimizer.kind.title
        self._rule = update_rule_of(train.optimizer)
        self._names = {tensor: name for name, tensor in tensors.items()}
        self.parts = (build or self._rule.build)(tensors, train)

    def set_learning_rate(self, learning_rate: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = learning_rate

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()

    def set_updates(self, updates: int) -> None:
        """Sets the count by which an optimizer corrects the bias of its moments."""
        for state in self._states().values():
            if isinstance(state.get(_STEP), torch.Tensor):
                state[_STEP].fill_(updates)
            elif _STEP in state:
                state[_STEP] = updates

    def lacks_state(self) -> bool:
        """Tells whether state is declared that no step has created yet."""
        return not self._states() and any(map(self._declared, self._names))

    def release_state(self) -> None:
        for part in self.parts:
            part.state.clear()

    def state_of(self, master: torch.Tensor) -> dict[str, tuple[torch.Tensor, StateTensor]]:
        """Gives what a checkpoint must hold for a tensor that is updated: each state tensor, and its declaration."""
        state = next((part.state[master] for part in self.parts if part.state.get(master)), None)
        if state is None:
            return {}
        self._require_declared(master, state)
        return {key: (state[key], declared) for key, declared in self._declared(master).items()}

    def require_declared_state(self) -> None:
        """Fails if the optimizer keeps other state than it declares, as a resumed run would then leave its curve."""
        for master, state in self._states().items():
            self._require_declared(master, state)

    def _states(self) -> dict[torch.Tensor, dict[str, Any]]:
        return {master: state for part in self.parts for master, state in part.state.items() if state}

    def _declared(self, master: torch.Tensor) -> Mapping[str, StateTensor]:
        # ZeRO swaps the named tensors for flat shards of its own, which have no name.
        return self._rule.state(self._names.get(master, ""), master.shape)

    def _require_declared(self, master: torch.Tensor, state: dict[str, Any]) -> None:
        declared = self._declared(master)
        if undeclared := state.keys() - {_STEP, *declared, *self._rule.not_saved}:
            raise RunError(
                f"{self._title} keeps the state '{min(undeclared)}', which its update rule does not declare, so "
                "checkpoints would leave it out. Add it to the rule's `state` or `not_saved`."
            )
        for key, expected in declared.items():
            if not self._is_as_declared(state.get(key), expected, master):
                raise RunError(f"the state '{key}' of {self._title} is not the tensor that its update rule declares.")

    def _is_as_declared(self, found: Any, expected: StateTensor, master: torch.Tensor) -> bool:
        if not isinstance(found, torch.Tensor) or found.dtype != expected.dtype:
            return False
        if master in self._names:
            return found.numel() == expected.elements(master.shape)
        return expected.is_elementwise  # a flat shard's size tells nothing: on NVMe it looks empty
