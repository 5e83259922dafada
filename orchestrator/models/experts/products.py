"""Grouped matrix products, as a loop over the groups that runs anywhere. A kernel may take its place."""

from itertools import pairwise

import torch
from torch import nn

from orchestrator.models.experts.routing import Groups

Tensor = torch.Tensor


class GroupedProducts(nn.Module):
    """Holds the method that a kernel may replace, for one layer of experts."""

    def multiply(self, left: Tensor, right: Tensor, groups: Groups, add_to: Tensor | None = None) -> Tensor:
        """Returns one product for each group of rows, or adds them to `add_to`. It records no gradient.

        [rows, inputs] × [groups, inputs, outputs] gives [rows, outputs]: each row times its group's matrix.
        [outputs, rows] × [rows, inputs] gives [groups, outputs, inputs], which is the gradient of such matrices.
        """
        return multiply_in_a_loop(left, right, groups, add_to)


def multiply_in_a_loop(left: Tensor, right: Tensor, groups: Groups, add_to: Tensor | None = None) -> Tensor:
    result = add_to
    if result is None:
        shape = (len(left), right.shape[-1])
        result = left.new_empty(shape if right.ndim == 3 else (len(groups), *shape))
    looped_grouped_mm_(left, right, groups.bounds, result, add_to is not None)
    return result


# As one operation, the planner need not trace each of its products.
@torch.library.custom_op("orchestrator::looped_grouped_mm_", mutates_args=["result"])
def looped_grouped_mm_(left: Tensor, right: Tensor, bounds: list[int], result: Tensor, adds: bool) -> None:
    """Writes each group's product straight into its place in `result`."""
    sizes = [stop - start for start, stop in pairwise(bounds)]
    if right.ndim == 3:
        operands = zip(left.split(sizes), right.unbind(), result.split(sizes), strict=True)
    else:
        operands = zip(left.split(sizes, dim=1), right.split(sizes), result.unbind(), strict=True)
    for size, (its_left, its_right, its_result) in zip(sizes, operands, strict=True):
        if size:
            its_result.addmm_(its_left, its_right, beta=int(adds))
        elif right.ndim == 2 and not adds:
            its_result.zero_()
