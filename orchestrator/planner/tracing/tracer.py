"""Traces passes through a model that has no weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from orchestrator.models.experts.layer import routed_layers
from orchestrator.models.long_context.offload import BLOCK_BYTES
from orchestrator.planner.tracing.gpu_kernels import GpuKernels, KernelTier
from orchestrator.planner.tracing.layers import LayerSkipper, layer_kinds
from orchestrator.planner.tracing.recorder import TooLongError, TraceRecorder, in_backward_pass
from orchestrator.planner.tracing.shape_only import TensorLayout, shape_only, tensors_in
from orchestrator.planner.tracing.timeline import Timeline, Weight


class Tracer:
    """Takes over a model whose parameters are on the meta device."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], repeats_keys: bool = False) -> None:
        self._repeats_keys = repeats_keys
        self._kinds = layer_kinds(model, layers)
        self._recorder = TraceRecorder()
        self._within_a_whole: set[nn.Module] = set()
        for parameter in model.parameters():
            # Swapping keeps the parameter's identity, and so its ties.
            torch.utils.swap_tensors(
                parameter, nn.Parameter(shape_only(TensorLayout.of(parameter)), parameter.requires_grad)
            )
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._gradient_is_complete)
        of_experts = routed_layers(model)
        for module in model.modules():
            self._watch_uses(module, whole=module in of_experts)
        self._of_experts = set(of_experts)

    @contextmanager
    def gathering_whole(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Inside, a call of one of these modules is one use of all the weights within it."""
        parents = [module for module in modules if module not in self._of_experts and any(module.children())]
        self._within_a_whole = {inner for parent in parents for child in parent.children() for inner in child.modules()}
        with ExitStack() as hooks:
            for module in parents:
                for hook in self._watch_uses(module, whole=True):
                    hooks.enter_context(hook)
            yield
        self._within_a_whole = set()

    def note_offloaded(self, size: int) -> None:
        self._recorder.intervals[-1].offloaded += size + -size % min(BLOCK_BYTES, 2 ** (size - 1).bit_length())

    def _watch_uses(self, module: nn.Module, whole: bool) -> list[RemovableHandle]:
        weights = tuple(map(Weight.of, module.parameters(recurse=whole)))
        if not weights:
            return []
        return [
            module.register_forward_pre_hook(partial(self._use_forward, weights)),
            module.register_forward_hook(partial(self._await_backward, weights)),
        ]

    def trace(self, compute: Callable[[], torch.Tensor], tier: KernelTier, backward: bool) -> Timeline:
        """Gives the timeline of `compute`, at the model's full depth, and if asked of its result's backward pass."""
        try:
            return self._trace(compute, tier, backward, self._kinds)
        except TooLongError:
            raise
        except Exception:  # some layers need what an earlier one left behind, such as its keys and values
            self._kinds = dict.fromkeys(self._kinds)
            return self._trace(compute, tier, backward, self._kinds)

    def _trace(self, compute: Callable[[], torch.Tensor], tier: KernelTier, backward: bool, kinds: dict) -> Timeline:
        self._recorder = TraceRecorder()
        skipper = LayerSkipper(self._recorder)
        stand_ins = nullcontext() if tier == "cpu" else GpuKernels(tier, self._repeats_keys)
        with skipper.over(kinds), torch.set_grad_enabled(backward), self._recorder, stand_ins:
            result = compute()
            if backward:
                self._recorder.mark("backward")
                torch.autograd.backward(result)
            self._recorder.mark("end")
        return skipper.at_full_depth()

    def _use_forward(self, weights: tuple[Weight, ...], module: nn.Module, _inputs: Any) -> None:
        if module not in self._within_a_whole:
            self._recorder.mark("recompute" if in_backward_pass() else "use", weights)

    def _use_backward(self, weights: tuple[Weight, ...], _gradient: Any) -> None:
        self._recorder.mark("use", weights)

    def _await_backward(self, weights: tuple[Weight, ...], module: nn.Module, _inputs: Any, output: Any) -> None:
        first = next((tensor for tensor in tensors_in(output) if tensor.requires_grad), None)
        if first is not None and module not in self._within_a_whole:
            first.register_hook(partial(self._use_backward, weights))

    def _gradient_is_complete(self, parameter: nn.Parameter) -> None:
        parameter.grad = None
        self._recorder.mark("gradient", (Weight.of(parameter),))
