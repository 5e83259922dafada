"""LoRA on fused experts. Its weights are those of PEFT's `target_parameters`, and are applied to the routed tokens.

PEFT stacks the experts' factors: A is [experts × rank, features], by expert and then rank, and B is
[features, rank × experts], by rank and then expert. Its own forward pass adds B × A to every expert's matrix, and so
needs the gradient of those whole matrices. Here each row passes through its own expert's two thin factors instead.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn

from orchestrator.models.adapter_names import NAME
from orchestrator.models.experts.routing import Routing
from orchestrator.models.experts.structure import ExpertMatrix, expert_matrices
from orchestrator.models.seeded import seeded_by_name

Tensor = torch.Tensor

_BUNDLE_WIDTH = 32
"""The ranks of as many experts as fit into this are multiplied together."""


class ExpertLora(NamedTuple):
    """The adapter on one projection of a layer's experts."""

    matrix: ExpertMatrix
    a: nn.Parameter
    b: nn.Parameter
    rank: int
    scale: float
    dropout: float

    @classmethod
    def on(cls, matrix: ExpertMatrix, layer: Any) -> "ExpertLora | None":
        """`layer` is what stands in the experts' place: they themselves, or PEFT's wrappers, one for each matrix."""
        while isinstance(layer, ParamWrapper) and layer.parameter_name != matrix.attribute:
            layer = layer.base_layer
        if not isinstance(layer, ParamWrapper) or layer.disable_adapters:
            return None
        dropout = layer.lora_dropout[NAME]
        return cls(
            matrix=matrix,
            a=layer.lora_A[NAME].weight,
            b=layer.lora_B[NAME].weight,
            rank=layer.r[NAME],
            scale=layer.scaling[NAME],
            dropout=dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0,
        )

    @property
    def b_comes_first(self) -> bool:
        """PEFT reads a matrix as [outputs, inputs] unless the module says otherwise, which Llama 4's fails to do."""
        return self.matrix.is_transposed and not getattr(self.matrix.owner, "is_transposed", False)

    def initial_values(self, seed: int) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """As in a linear layer's adapter, the factor that takes the inputs is drawn, and the other is zero."""
        first, second = (self.b, self.a) if self.b_comes_first else (self.a, self.b)
        inputs = first.shape[0] if self.b_comes_first else first.shape[1]
        with seeded_by_name(seed, self.matrix.name):
            drawn = torch.empty(first.shape).uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
        yield first, drawn
        yield second, torch.zeros(second.shape)

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Adds these values of A and B to the 3-D weight. Only one expert's matrix is in fp32 at a time."""
        merged = torch.empty_like(weight, memory_format=torch.contiguous_format)
        a_by_expert = a.float().unflatten(0, (len(weight), -1))
        b_by_expert = b.float().unflatten(1, (-1, len(weight))).permute(2, 0, 1)
        for expert, (its_a, its_b) in enumerate(zip(a_by_expert, b_by_expert, strict=True)):
            update = its_b @ its_a
            if self.matrix.is_transposed and not self.b_comes_first:
                update = update.T
            merged[expert] = weight[expert].float().add(update, alpha=self.scale)
        return merged


class Bundles:
    """The factors of a few neighbouring experts side by side, as one pair of width experts × rank.

    A product of rank 8 takes about as long as one of rank 32, and there are then a quarter as many. What a row gets
    from the other experts of its bundle is set to zero between the two factors.
    """

    def __init__(self, lora: ExpertLora, routing: Routing) -> None:
        self._lora, self._routing = lora, routing
        self._experts = len(routing.groups)
        most = max(1, _BUNDLE_WIDTH // lora.rank)
        self._size = max(size for size in range(1, most + 1) if self._experts % size == 0)
        self.groups = routing.groups.joined(self._size)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Returns [bundles, width, inputs] and [bundles, width, outputs]."""
        lora, shape = self._lora, (len(self.groups), self._size * self._lora.rank, -1)
        a = lora.a.view(shape)
        b = lora.b.view(-1, lora.rank, self._experts).permute(2, 1, 0).contiguous().view(shape)
        return (b, a) if lora.b_comes_first else (a, b)

    def in_layout_of_peft(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Returns A and B for tensors that are laid out as `factors` are, such as their gradients."""
        a, b = (second, first) if self._lora.b_comes_first else (first, second)
        return a.flatten(0, 1), b.reshape(self._experts, self._lora.rank, -1).permute(2, 1, 0).flatten(1)

    def keep_own_(self, low_rank: Tensor) -> Tensor:
        """Scales [rows, width] in place, and zeroes what belongs to other experts than each row's own."""
        if self._size > 1:
            places = torch.arange(self._size, device=low_rank.device)
            is_foreign = (self._routing.expert_of_row % self._size)[:, None] != places
            low_rank.unflatten(1, (self._size, -1)).masked_fill_(is_foreign[..., None], 0)
        return low_rank.mul_(self._lora.scale)


def adapted_experts(model: nn.Module) -> dict[str, ExpertLora]:
    """Returns the adapter of each matrix that has one, by the name that the matrix has without an adapter."""
    adapted = {}
    for matrix in expert_matrices(model):
        if lora := ExpertLora.on(matrix, model.get_submodule(matrix.owner_name)):
            adapted[matrix.name] = lora
    return adapted
