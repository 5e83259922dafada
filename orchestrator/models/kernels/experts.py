"""The kernel for a mixture's grouped matrix products, and its self-check."""

from functools import partial
from typing import Any

import torch

from orchestrator.models.experts.products import GroupedProducts, multiply_at_once
from orchestrator.models.experts.routing import Groups
from orchestrator.models.kernel_api.self_check import Comparison, Probe

Tensor = torch.Tensor


def is_grouped_products(module: Any) -> bool:
    return isinstance(module, GroupedProducts)


def compare_grouped_products(probe: Probe) -> Comparison:
    """There are groups of uneven sizes, of one row and of none, and the matrices lie in either order in memory."""
    ends = [0, 1, probe.tokens // 3, probe.tokens // 3, probe.tokens, probe.tokens]
    groups = Groups(torch.tensor(ends, dtype=torch.int32, device=probe.device))
    operands = probe.randoms((probe.tokens, probe.width), (len(ends), 2 * probe.width, probe.width))

    def reference(rows: Tensor, matrices: Tensor) -> Tensor:
        spans = zip(matrices, groups.bounds, ends, strict=False)
        return torch.cat([rows[start:stop] @ matrix.T for matrix, start, stop in spans])

    return Comparison(partial(_Product.apply, groups), reference, operands)


class _Product(torch.autograd.Function):
    """Makes each of the three kinds of product that a layer of experts does."""

    @staticmethod
    def forward(context: Any, groups: Groups, rows: Tensor, matrices: Tensor) -> Tensor:
        context.multiply = partial(multiply_at_once, GroupedProducts(), groups=groups)
        context.save_for_backward(rows, matrices)
        return context.multiply(rows, matrices.mT)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        rows, matrices = context.saved_tensors
        return None, context.multiply(gradient, matrices), context.multiply(gradient.T, rows)
