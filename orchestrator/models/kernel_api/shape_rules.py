"""What the planner traces in place of another library's kernel: the memory that it takes, and nothing else."""

import math
from typing import Any

import torch
from torch import Tensor

from orchestrator.models.packed import Packed


def reading(*operands: Tensor) -> None:
    """Stands for a kernel's pass over these tensors, which takes time and no memory."""
    for operand in operands:
        operand.detach().sum()


def chunk_states(keys: Tensor, values: Tensor, chunk_tokens: int, packed: Packed | None, dtype: torch.dtype) -> Tensor:
    """Allocates linear attention's state at the start of each chunk. Each packed example starts a new chunk.

    Keys and values are [batch, tokens, heads, width].
    """
    batch, tokens, heads, value_width = values.shape
    lengths = [tokens] if packed is None else packed.lengths
    chunks = sum(math.ceil(length / chunk_tokens) for length in lengths)
    return values.new_empty(batch, chunks, heads, keys.shape[-1], value_width, dtype=dtype)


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
