"""The first-order linear recurrence under Mamba's and HGRN's scans, in place and for any device."""

import math

import torch

_SMALLEST_GROUP = 4
_WIDE_ON_A_CPU = 2**13  # elements of one step, from which the calls cost less than a second pass over memory


# As one operation, the planner need not trace each of its steps.
@torch.library.custom_op("orchestrator::carry_", mutates_args=["values"])
def carry_(links: torch.Tensor, values: torch.Tensor, backwards: bool) -> None:
    """Adds to each of `values`, in turn, the one before it times the link between the two.

    Time is the first dimension, in which `links` is shorter by one. Nothing is divided, so links may be 0.
    """
    if backwards:
        targets, state = values[:-1], values[-1]
    else:
        targets, state = values[1:], values[0]
    group_size = math.isqrt(len(links))
    grouped_steps = 0
    if group_size >= _SMALLEST_GROUP and not (values.is_cpu and state.numel() >= _WIDE_ON_A_CPU):
        grouped_steps = len(links) // group_size * group_size
    if backwards:
        edge = len(links) - grouped_steps
        in_groups, rest = slice(edge, None), slice(edge)
    else:
        in_groups, rest = slice(grouped_steps), slice(grouped_steps, None)
    if grouped_steps:
        shape = (-1, group_size)
        state = _carry_in_groups(
            links[in_groups].unflatten(0, shape), targets[in_groups].unflatten(0, shape), state, backwards
        )
    for link, value in _in_turn(links[rest], targets[rest], backwards=backwards):
        state = value.addcmul_(link, state)


def _carry_in_groups(links: torch.Tensor, values: torch.Tensor, state: torch.Tensor, backwards: bool) -> torch.Tensor:
    """Takes [groups, steps of a group, …], and gives the last state.

    All groups advance side by side: first from nothing, to find what each passes on, then from their true starts.
    """
    steps = _in_turn(links.transpose(0, 1), values.transpose(0, 1), backwards=backwards)
    ends = steps[0][1].clone()
    for link, value in steps[1:]:
        torch.addcmul(value, link, ends, out=ends)
    starts = torch.empty_like(ends)
    for start, decay, end in _in_turn(starts, links.prod(dim=1), ends, backwards=backwards):
        state = end.addcmul_(decay, start.copy_(state))
    for link, value in steps:
        starts = value.addcmul_(link, starts)
    return state


def _in_turn(*tensors: torch.Tensor, backwards: bool) -> list[tuple[torch.Tensor, ...]]:
    """Gives the tensors' slices for each step, in the order of the recurrence."""
    steps = list(zip(*(tensor.unbind() for tensor in tensors), strict=True))
    return steps[::-1] if backwards else steps


def chunks(length: int, tokens: int) -> list[slice]:
    return [slice(start, start + tokens) for start in range(0, length, tokens)]


def time_first(tensor: torch.Tensor, chunk: slice) -> torch.Tensor:
    """Takes [batch, tokens, …], and gives [tokens of the chunk, batch, …] in fp32."""
    return tensor[:, chunk].transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format).contiguous()
