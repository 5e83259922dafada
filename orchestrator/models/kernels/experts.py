"""Torch's `grouped_mm` as the kernel for a mixture's matrix products, with its self-check and its shape rule."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from orchestrator.models.experts.products import GroupedProducts, multiply_in_a_loop
from orchestrator.models.experts.routing import Groups
from orchestrator.models.kernel_api.self_check import Comparison, Probe

Tensor = torch.Tensor

_ALIGNMENT = 16  # bytes, to which `grouped_mm` needs its operands' addresses and strides aligned


def is_grouped_products(module: Any) -> bool:
    return isinstance(module, GroupedProducts)


def multiply_at_once(
    _products: GroupedProducts, left: Tensor, right: Tensor, groups: Groups, add_to: Tensor | None = None
) -> Tensor:
    """`GroupedProducts.multiply` by `grouped_mm`. Operands of odd sizes, which it refuses, go through the loop."""
    if not (_is_aligned(left) and _is_aligned(right)):
        return multiply_in_a_loop(left, right, groups, add_to)
    product = functional.grouped_mm(left, right, offs=groups.ends)
    return product if add_to is None else add_to.add_(product)


def _is_aligned(operand: Tensor) -> bool:
    *_, rows, columns = operand.stride()
    steps = (operand.storage_offset(), max(rows, columns), *operand.stride()[:-2])
    return min(rows, columns) == 1 and all(step * operand.element_size() % _ALIGNMENT == 0 for step in steps)


def product_shapes(
    _products: GroupedProducts, left: Tensor, right: Tensor, groups: Groups, add_to: Tensor | None = None
) -> Tensor:
    """Takes the memory of `multiply_at_once`. Torch's own shape rule for `grouped_mm` knows only bf16."""
    product = multiply_in_a_loop(left, right, groups)
    return product if add_to is None else add_to.add_(product)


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
