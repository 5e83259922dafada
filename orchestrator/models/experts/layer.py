"""The forward pass of fused experts, which takes the place of transformers' and of PEFT's wrappers around it."""

from functools import partial
from typing import Any

import torch
from torch import nn

from orchestrator.models.experts.lora import ExpertLora
from orchestrator.models.experts.products import GroupedProducts
from orchestrator.models.experts.projection import Projection
from orchestrator.models.experts.routing import Routing
from orchestrator.models.experts.structure import ExpertMatrix, block_of, fused_experts, matrices_of, takes_every_token

Tensor = torch.Tensor


def route_experts(model: nn.Module, routing: type[Routing] = Routing) -> None:
    """Makes the model's fused experts run on routed tokens. Call it once the model has its adapter.

    Modules and parameters keep their names, and only these instances change.
    """
    for name, experts in fused_experts(model).items():
        layer = model.get_submodule(name)
        experts.products = GroupedProducts()
        # The compiler would specialize on each routing.
        layer.forward = torch.compiler.disable(_RoutedExperts(layer, experts, name, routing).forward)
        if takes_every_token(experts):
            block = block_of(model, name)
            block.forward = partial(_forward_of_dense_block, block)


def routed_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that are called for fused experts.

    Such a module uses all parameters within it, its adapter's too, without calling the modules that hold them.
    """
    return [model.get_submodule(name) for name in fused_experts(model)]


class _RoutedExperts:
    def __init__(self, layer: nn.Module, experts: Any, name: str, routing: type[Routing]) -> None:
        """`layer` stands in the place of `experts`: it is that module, or PEFT's wrapper around it."""
        self._layer = layer
        self._experts = experts
        self._up, self._down = matrices_of(name, experts)
        self._routing = routing

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Takes [tokens, features], and the router's [tokens, top-k] choices and weights. Gives [tokens, features]."""
        experts = self._experts
        routing = self._routing(choices, experts.num_experts)
        weights = weights.to(hidden.dtype)
        row_weights = routing.weights_of_rows(weights)
        inner = self._project(self._up, hidden, routing)

        if takes_every_token(experts):  # here the routing weights scale the experts' inputs
            gate, up = (inner * row_weights).chunk(2, dim=-1)
            return self._project(self._down, experts.act_fn(gate) * up, routing, gives_tokens=True)

        inner = self._with_bias(self._up, inner, routing)
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        if getattr(experts, "has_post_expert_norm", False):
            outputs = self._with_bias(self._down, self._project(self._down, inner, routing), routing)
            return routing.combine(experts._apply_post_expert_norm(outputs, routing.expert_of_row) * row_weights)

        # Weighting the last projection's inputs gives the same sum, and its wider outputs need not be kept.
        outputs = self._project(self._down, inner * row_weights, routing, gives_tokens=True)
        if experts.has_bias:
            weights_of_all = weights.new_zeros(len(weights), experts.num_experts).scatter_add(1, choices, weights)
            outputs = outputs.addmm(weights_of_all, experts.down_proj_bias)
        return outputs

    def _project(self, matrix: ExpertMatrix, inputs: Tensor, routing: Routing, gives_tokens: bool = False) -> Tensor:
        lora = ExpertLora.on(matrix, self._layer)
        takes_tokens = matrix is self._up
        return Projection(matrix, lora, routing, self._experts.products, takes_tokens, gives_tokens)(inputs)

    def _with_bias(self, matrix: ExpertMatrix, rows: Tensor, routing: Routing) -> Tensor:
        if not self._experts.has_bias:
            return rows
        return rows + getattr(self._experts, f"{matrix.attribute}_bias").index_select(0, routing.expert_of_row)


def _forward_of_dense_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each expert only the tokens that chose it, where the model's own code gives every expert all of them."""
    hidden = hidden.reshape(-1, hidden.shape[-1])
    scores, logits = block.router(hidden)
    choices = logits.topk(block.top_k, dim=1).indices
    routed = block.experts(hidden, choices, scores.gather(1, choices))
    return block.shared_expert(hidden) + routed, logits
