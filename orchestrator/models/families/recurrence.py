"""The first-order linear recurrence under Mamba's and HGRN's scans, in place and for any device."""

import math
from collections.abc import Sequence

import torch

_WIDE_ON_A_CPU = 2**13  # elements of one step, from which the calls cost less than a second pass over memory


# As one operation, the planner need not trace each of its steps.
@torch.library.custom_op("orchestrator::carry_", mutates_args=["values"])
def carry_(links: torch.Tensor, values: torch.Tensor, backwards: bool) -> None:
    """Adds to each of `values`, in turn, the one before it times the link between the two.

    Time is the first dimension, in which `links` is shorter by one. Nothing is divided, so links may be 0.
    """

    def in_turn(tensor: torch.Tensor, dim: int = 0) -> Sequence[torch.Tensor]:
        return tensor.unbind(dim)[:: -1 if backwards else 1]

    targets, state = (values[:-1], values[-1]) if backwards else (values[1:], values[0])
    size = math.isqrt(len(links))
    grouped = 0 if size < 4 or (values.is_cpu and state.numel() >= _WIDE_ON_A_CPU) else len(links) // size * size
    edge = len(links) - grouped if backwards else grouped
    in_groups, rest = (slice(edge, None), slice(edge)) if backwards else (slice(edge), slice(edge, None))
    if grouped:
        # All groups advance side by side: first from nothing, to find what each passes on, then from their true starts.
        group_links, group_values = (it[in_groups].unflatten(0, (-1, size)) for it in (links, targets))
        steps = list(zip(in_turn(group_links, 1), in_turn(group_values, 1), strict=True))
        ends = steps[0][1].clone()
        for link, value in steps[1:]:
            torch.addcmul(value, link, ends, out=ends)
        starts = torch.empty_like(ends)
        for start, decay, end in zip(*map(in_turn, (starts, group_links.prod(dim=1), ends)), strict=True):
            state = end.addcmul_(decay, start.copy_(state))
        for link, value in steps:
            starts = value.addcmul_(link, starts)
    for link, value in zip(in_turn(links[rest]), in_turn(targets[rest]), strict=True):
        state = value.addcmul_(link, state)


def chunks(length: int, tokens: int) -> list[slice]:
    return [slice(start, start + tokens) for start in range(0, length, tokens)]


def time_first(tensor: torch.Tensor, chunk: slice) -> torch.Tensor:
    """A chunk of a batch of sequences, in fp32."""
    return tensor[:, chunk].transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format).contiguous()
