"""Running only a few of a model's layers, and filling in the timeline of the others from layers of the same kind."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from orchestrator.planner.tracing.recorder import TraceRecorder
from orchestrator.planner.tracing.shape_only import tensors_in
from orchestrator.planner.tracing.timeline import Interval, Weight


def layer_kinds(model: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, Hashable]:
    """Layers of one kind take the same memory. A stack's first and last layer are each a kind of their own."""
    kinds: dict[nn.Module, Hashable] = {}
    wanted = set(layers)
    for stack in model.modules():
        members = [child for child in stack.children() if child in wanted]
        for layer in members:
            wanted -= set(layer.modules())
            kinds[layer] = None if layer in (members[0], members[-1]) else (id(stack), _structure_of(layer))
    return kinds


def _structure_of(layer: nn.Module) -> Hashable:
    """Describes a layer by its classes, sizes and switches, such as whether its attention slides."""
    return tuple(
        (
            type(module),
            *map(Weight.of, module.parameters(recurse=False)),
            *((name, value) for name, value in vars(module).items() if isinstance(value, str | bool | None)),
        )
        for module in layer.modules()
    )


@dataclass(eq=False)
class _Run:
    """A call of a layer that really ran."""

    forward: slice
    backward_start: int | None = None
    skipped_after: list["_Run"] = field(default_factory=list)
    """For each call that was skipped right after this one, the run that stands for it."""


class LayerSkipper:
    """A skipped layer hands on the output of the one before it."""

    def __init__(self, recorder: TraceRecorder) -> None:
        self._recorder = recorder
        self._runs: list[_Run] = []
        self._by_kind: dict[Hashable, _Run] = {}
        self._output: Any = None
        self._shared: list[torch.Tensor] = []
        """Masks and the like, kept so that their release is not part of an interval that will be repeated."""

    @contextmanager
    def over(self, kinds: dict[nn.Module, Hashable]) -> Iterator[None]:
        replaced = {layer: vars(layer).get("forward") for layer in kinds}  # as gradient checkpointing does
        layers = list(kinds)
        for position, layer in enumerate(layers):
            previous = layers[max(0, position - 1)]
            kind = kinds[layer]
            if kind:  # a layer's interval also sees the release of what the one before it gave and did not keep
                kind = (kind, replaced[layer] is None, replaced[previous] is None)
            may_skip_next = position + 1 < len(layers) and kinds[layers[position + 1]] is not None
            layer.forward = partial(self._call, layer.forward, kind, may_skip_next)
        try:
            yield
        finally:
            for layer, forward in replaced.items():
                del layer.forward
                if forward:
                    layer.forward = forward

    def at_full_depth(self) -> list[Interval]:
        """Gives the timeline, with the intervals of each skipped layer filled in."""
        intervals = self._recorder.finish()
        starts = sorted(run.backward_start for run in self._runs if run.backward_start)
        backward = {start: intervals[start:end] for start, end in pairwise([*starts, len(intervals)])}
        missing: dict[int, list[Interval]] = {}
        for run in self._runs:
            missing[run.forward.stop] = [part for twin in run.skipped_after for part in intervals[twin.forward]]
            if run.backward_start:
                twins = [twin.backward_start for twin in reversed(run.skipped_after) if twin.backward_start]
                missing[run.backward_start] = [part for start in twins for part in backward[start]]
        timeline = []
        for number, interval in enumerate(intervals):
            timeline += missing.get(number, [])
            timeline.append(interval)
        return timeline

    def _call(self, forward: Callable, kind: Hashable, may_skip_next: bool, *arguments: Any, **options: Any) -> Any:
        start = self._recorder.mark("layer")
        if self._runs and self._runs[-1].forward.stop is None:
            self._runs[-1].forward = slice(self._runs[-1].forward.start, start)
        output = self._output
        self._output = None
        if kind:
            kind = (kind, any(tensor.requires_grad for tensor in tensors_in(output)))
        if kind and kind in self._by_kind:
            self._runs[-1].skipped_after.append(self._by_kind[kind])
        else:
            run = _Run(slice(start, None))
            self._runs.append(run)
            self._by_kind[kind] = run
            if kind:
                self._keep_shared((arguments, tuple(options.values())), output)
            del output
            output = forward(*arguments, **options)
            hidden = next(tensors_in(output))
            if hidden.requires_grad:
                hidden.register_hook(partial(self._backward_begins, run))
        self._output = output if may_skip_next else None
        return output

    def _keep_shared(self, inputs: Any, previous_output: Any) -> None:
        hidden = next(tensors_in(previous_output))
        self._shared += [tensor for tensor in tensors_in(inputs) if tensor is not hidden]

    def _backward_begins(self, run: _Run, _gradient: Any) -> None:
        run.backward_start = self._recorder.mark("layer")
