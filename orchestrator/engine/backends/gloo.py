"""ZeRO's two large collective calls, for workers on the CPU.

gloo's own all-gather goes through a copy of the whole result, and its reduce-scatter sums a copy of everything on
every rank. These two copy nothing, and the second sends half as much.
"""

from typing import Any, NamedTuple

import torch
from torch import distributed

PIECE_ELEMENTS = 2**19
"""Gradients are exchanged in pieces that stay in the CPU's cache until they are added."""


class _Broadcasts(NamedTuple):
    works: list[Any]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def all_gather(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> _Broadcasts | None:
    """Each rank's input goes straight to its place in every rank's output."""
    parts = output_tensor.detach().view(distributed.get_world_size(group), input_tensor.numel())  # [ranks, elements]
    parts[distributed.get_rank(group)].copy_(input_tensor.detach().view(-1))
    works = [distributed.broadcast(part, group_src=rank, group=group, async_op=True) for rank, part in enumerate(parts)]
    if async_op:
        return _Broadcasts(works)
    _Broadcasts(works).wait()
    return None


def reduce_scatter(
    output: torch.Tensor, whole: torch.Tensor, op: Any, group: Any = None, async_op: bool = False
) -> None:
    """Each rank is sent only the part that it sums. `output` may be that part of `whole`."""
    assert op == distributed.ReduceOp.SUM and not async_op
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    parts = whole.view(ranks, output.numel())  # [ranks, elements]
    total = output.view(-1)
    if not total.is_set_to(parts[rank]):
        total.copy_(parts[rank])
    arrived = total.new_empty(min(len(total), PIECE_ELEMENTS))
    for distance in range(1, ranks):
        receiver = (rank + distance) % ranks
        sender = (rank - distance) % ranks
        outgoing = parts[receiver].split(PIECE_ELEMENTS)
        sending = [distributed.isend(piece, group=group, group_dst=receiver) for piece in outgoing]
        for piece in total.split(PIECE_ELEMENTS):
            distributed.recv(arrived[: len(piece)], group=group, group_src=sender)
            piece.add_(arrived[: len(piece)])
        for work in filter(None, sending):
            work.wait()
