"""`plan.mlp_chunk_tokens`: the modules that work token by token run on a chunk of the tokens at a time.

Only a chunk's activations are ever in memory, as the backward pass computes each chunk again. DeepSpeed's `TiledMLP`
does the same with one `backward` a chunk, which adds gradients up in half precision and needs as many chunks on every
rank. Here each weight gets one gradient, however many chunks there are.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from orchestrator.models.experts.layer import routed_layers

_MLP_CLASSES = re.compile(r".*(MLP|Mlp|FeedForward|FFN|DenseActDense|DenseGatedActDense)")
_PARTS_OF_A_MIXTURE = ("experts", "router")


def chunkable_modules(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Gives the dense MLPs, the fused experts and the layers' own norms. The self-check proves them token-wise.

    A router sees all tokens at once, as its balancing loss is over whole examples.
    """
    found = []
    for layer in layers:
        found += mlps_of(layer)
        found += [child for child in layer.children() if type(child).__name__.endswith("RMSNorm")]
    return list(dict.fromkeys(found))


def mlps_of(layer: nn.Module) -> list[nn.Module]:
    """Gives its fused experts and its dense MLPs."""
    return [*routed_layers(layer), *_dense_mlps(layer)]


def _dense_mlps(parent: nn.Module) -> Iterator[nn.Module]:
    for name, child in parent.named_children():
        if name in _PARTS_OF_A_MIXTURE:
            continue
        is_mixture = any(hasattr(child, part) for part in _PARTS_OF_A_MIXTURE)
        if _MLP_CLASSES.fullmatch(type(child).__name__) and not is_mixture:
            yield child
        else:
            yield from _dense_mlps(child)


def set_chunking(modules: Sequence[nn.Module], tokens: int, tracing: bool = False) -> None:
    """Wraps each module's present `forward`, so kernels are installed first. 0 tokens turns chunking off."""
    for module in modules:
        if isinstance(module.forward, _ChunkedForward):
            module.forward = module.forward.whole
        if tokens:
            module.forward = _ChunkedForward(module, module.forward, tokens, tracing)


@dataclass(frozen=True)
class _ChunkedForward:
    """Takes tensors that all begin with the dimensions of the tokens, and of which the first ends with features."""

    module: nn.Module
    whole: Callable[..., Tensor]
    tokens: int
    tracing: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        # Even one chunk goes this way, since ZeRO needs the gradients in the same order on every rank.
        # The inputs are saved before any work is done: gradient checkpointing stops recomputing at the last tensor
        # that a layer saves, so it does not run a final MLP that the backward pass is about to run anyway.
        saved = _Saved(inputs)
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        return _InChunks.apply(self, saved, len(inputs), *inputs, *weights)

    def chunks(self, count: int) -> list[slice]:
        chunks = [slice(start, start + self.tokens) for start in range(0, count, self.tokens)]
        if self.tracing:  # every later chunk takes at most the memory of the second
            return chunks[:2]
        return chunks

    def on_rows(self, rows: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
        """Runs on [tokens, features], which the module gets with as many dimensions as its real inputs have."""
        shaped = [part[(None,) * (whole.dim() - 2)] for part, whole in zip(rows, like, strict=True)]
        return self.whole(*shaped).flatten(0, -2)


class _Saved:
    """Tensors that gradient checkpointing sees as saved for the backward pass."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # In torch 2.11 it is the output that keeps them alive, and its `grad_fn` alone would not.
        self._output = _Save.apply(torch.empty(0, requires_grad=True), *tensors)

    def tensors(self) -> tuple[Tensor, ...]:
        return self._output.grad_fn.saved_tensors


class _Save(torch.autograd.Function):
    """Only holds saved tensors for another function. No gradient passes through it."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return anchor.clone()


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, chunked: _ChunkedForward, saved: _Saved, input_count: int, *tensors: Tensor) -> Tensor:
        inputs, weights = tensors[:input_count], tensors[input_count:]
        context.chunked, context.saved, context.weights = chunked, saved, weights
        context.random_state = _RandomState(inputs[0])
        rows = [tensor.flatten(0, -2) for tensor in inputs]
        outputs = None
        for chunk in chunked.chunks(len(rows[0])):
            result = chunked.on_rows([tensor[chunk] for tensor in rows], inputs)
            if outputs is None:
                outputs = result.new_empty(*inputs[0].shape[:-1], result.shape[-1])
            outputs.flatten(0, -2)[chunk].copy_(result)
            del result
        assert outputs is not None
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved.tensors()
        context.saved = None
        weights = context.weights
        needs_gradient = context.needs_input_grad[3 : 3 + len(inputs)]
        rows = [tensor.flatten(0, -2) for tensor in inputs]
        of_outputs = gradient.flatten(0, -2)
        of_inputs = {place: inputs[place].new_empty(inputs[place].shape) for place in _true_places(needs_gradient)}
        of_weights: dict[int, Tensor] = {}

        def add_gradients_of(chunk: slice) -> None:
            with torch.enable_grad():
                parts = [tensor.detach()[chunk].requires_grad_(place in of_inputs) for place, tensor in enumerate(rows)]
                result = context.chunked.on_rows(parts, inputs)
            wanted = [*(parts[place] for place in of_inputs), *weights]
            found = torch.autograd.grad(result, wanted, of_outputs[chunk], materialize_grads=True)
            for whole, part in zip(of_inputs.values(), found, strict=False):
                whole.flatten(0, -2)[chunk].copy_(part)
            for place, part in enumerate(found[len(of_inputs) :]):
                if place in of_weights:
                    of_weights[place].add_(part)
                else:
                    of_weights[place] = part.float()

        with context.random_state.replayed():
            for chunk in context.chunked.chunks(len(of_outputs)):
                add_gradients_of(chunk)
        rounded = [of_weights.pop(place).to(weight.dtype) for place, weight in enumerate(weights)]
        return None, None, None, *map(of_inputs.get, range(len(inputs))), *rounded


def _true_places(flags: Sequence[bool]) -> list[int]:
    return [place for place, flag in enumerate(flags) if flag]


class _RandomState:
    """The state of the generators at one moment, so that dropout can draw the same masks again."""

    def __init__(self, tensor: Tensor) -> None:
        self._of_cpu = torch.get_rng_state()
        self._devices, self._of_devices = get_device_states(tensor)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._of_cpu)
            if self._devices:
                set_device_states(self._devices, self._of_devices)
            yield
