"""One projection of a layer's experts with its adapter, forward and backward.

For the backward pass it keeps only its inputs, and those only if something in it trains. It keeps no weight: that is
read from the module again, by when ZeRO-3 has gathered it anew, and dequantized again.
"""

from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.models.experts.lora import Bundles, ExpertLora
from orchestrator.models.experts.products import GroupedProducts
from orchestrator.models.experts.routing import Routing
from orchestrator.models.experts.structure import ExpertMatrix
from orchestrator.models.quantization.layers import quantized_weight

Tensor = torch.Tensor

DEQUANTIZED_AT_ONCE = 2**25
"""Weights, or one expert's matrix if that has more."""


@dataclass(frozen=True)
class Projection:
    matrix: ExpertMatrix
    lora: ExpertLora | None
    routing: Routing
    products: GroupedProducts
    takes_tokens: bool
    """Whether it takes [tokens, inputs], and copies each token to its rows. Otherwise it takes [rows, inputs]."""
    gives_tokens: bool
    """Whether it sums each token's rows, and gives [tokens, outputs]. Otherwise it gives [rows, outputs]."""

    def __call__(self, inputs: Tensor) -> Tensor:
        factors = (self.lora.a, self.lora.b) if self.lora else (None, None)
        return _Project.apply(self, inputs, self.matrix.parameter, *factors)

    def input_rows(self, inputs: Tensor) -> Tensor:
        return self.routing.dispatch(inputs) if self.takes_tokens else inputs

    def times_weight(self, rows: Tensor, backwards: bool = False) -> Tensor:
        """Turns [rows, inputs] into [rows, outputs], or the other way round."""
        matrix, groups, multiply = self.matrix, self.routing.groups, self.products.multiply
        quantized = quantized_weight(matrix.owner, matrix.attribute)
        if quantized is None:
            weight: Tensor = matrix.parameter
            return multiply(rows, weight.mT if backwards == matrix.is_transposed else weight, groups)
        result = rows.new_zeros(len(rows), quantized.in_features if backwards else quantized.out_features)
        at_once = max(1, DEQUANTIZED_AT_ONCE // (quantized.in_features * quantized.out_features))
        for start, stop in _runs_with_rows(groups.bounds, at_once):
            its_rows, its_groups = groups.part(start, stop)
            weight = quantized.matrices(matrix.parameter, start, stop)
            multiply(rows[its_rows], weight if backwards else weight.mT, its_groups, result[its_rows])
            del weight  # before the next ones are dequantized
        return result


def _runs_with_rows(bounds: list[int], longest: int) -> list[tuple[int, int]]:
    """Returns ranges of neighbouring experts that all have rows. No other expert need be dequantized."""
    runs: list[tuple[int, int]] = []
    for expert in range(len(bounds) - 1):
        if bounds[expert] == bounds[expert + 1]:
            continue
        extends_last = runs and runs[-1][1] == expert and expert - runs[-1][0] < longest
        start = runs.pop()[0] if extends_last else expert
        runs.append((start, expert + 1))
    return runs


class _Project(torch.autograd.Function):
    """An expert without rows gets a gradient of zeros, so all ranks have the same gradients to reduce."""

    @staticmethod
    def forward(context: Any, projection: Projection, inputs: Tensor, *_parameters: Tensor | None) -> Tensor:
        lora, multiply = projection.lora, projection.products.multiply
        rows = projection.input_rows(inputs)
        outputs = projection.times_weight(rows)
        low_rank = kept = None
        if lora:
            context.bundles = bundles = Bundles(lora, projection.routing)
            first, second = bundles.factors()
            if lora.dropout:
                rows, kept = torch.native_dropout(rows, lora.dropout, True)
            low_rank = bundles.keep_own_(multiply(rows, first.mT, bundles.groups))
            multiply(low_rank, second, bundles.groups, outputs)
        del rows
        context.projection = projection
        trains = any(context.needs_input_grad[2:])
        context.save_for_backward(inputs if trains else None, low_rank, kept)
        return projection.routing.combine(outputs) if projection.gives_tokens else outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        projection: Projection = context.projection
        routing, multiply = projection.routing, projection.products.multiply
        inputs, low_rank, kept = context.saved_tensors
        _, inputs_need_gradient, weight_trains, *_ = context.needs_input_grad
        of_outputs = routing.dispatch(gradient) if projection.gives_tokens else gradient.contiguous()
        of_inputs = of_weight = of_a = of_b = None

        if weight_trains:
            left, right = of_outputs, projection.input_rows(inputs)
            if projection.matrix.is_transposed:
                left, right = right, left
            of_weight = multiply(left.T, right, routing.groups)
            del left, right

        if projection.lora:
            bundles: Bundles = context.bundles
            first, second = bundles.factors()
            of_low_rank = bundles.keep_own_(multiply(of_outputs, second.mT, bundles.groups))
            rows = projection.input_rows(inputs)
            if kept is not None:
                rows = rows * kept
                of_low_rank /= 1 - projection.lora.dropout
            of_a, of_b = bundles.in_layout_of_peft(
                multiply(of_low_rank.T, rows, bundles.groups), multiply(low_rank.T, of_outputs, bundles.groups)
            )
            del rows

        if inputs_need_gradient:
            of_rows = projection.times_weight(of_outputs, backwards=True)
            if kept is not None:
                of_rows.addcmul_(multiply(of_low_rank, first, bundles.groups), kept)
            elif projection.lora:
                multiply(of_low_rank, first, bundles.groups, of_rows)
            of_inputs = routing.combine(of_rows) if projection.takes_tokens else of_rows
        return None, of_inputs, of_weight, of_a, of_b
