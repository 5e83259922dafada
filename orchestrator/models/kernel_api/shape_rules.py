"""What the planner traces in place of another library's kernel: the memory that it takes, and nothing else."""

from typing import Any

import torch

Tensor = torch.Tensor


def keeping(*operands: Tensor, reuses_operands: bool = False) -> Tensor:
    """Stands for a kernel that keeps its operands for the backward pass, and gives one tensor like the first.

    With `reuses_operands` it writes their gradients over them, and so allocates none.
    """
    return _Keeping.apply(reuses_operands, *operands)


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reuses_operands: bool, *operands: Tensor) -> Tensor:
        context.reuses_operands = reuses_operands
        context.save_for_backward(*operands)
        return torch.empty_like(operands[0])

    @staticmethod
    def backward(context: Any, _gradient: Tensor) -> tuple[Tensor | None, ...]:
        if context.reuses_operands:
            return None, *(operand.detach() for operand in context.saved_tensors)
        return None, *(torch.empty_like(operand) for operand in context.saved_tensors)
