"""Holding a kernel against the code that it replaces, on the device where it is to run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.models.packed import Packed

TOLERANCE = {torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 5e-2}
"""Of the relative error. Other libraries' Triton kernels multiply fp32 in TF32."""
_TIMED_CALLS = 5


class Probe(NamedTuple):
    """Where a kernel is tried, and at what size. The default size passes a chunk's end and divides no block."""

    device: torch.device
    dtype: torch.dtype
    tokens: int = 75
    width: int = 24
    """Stands for the model's hidden size."""

    def random(self, *shape: int, seed: int = 0) -> Tensor:
        """Drawn without touching the generators that training uses."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self.device).to(self.dtype)

    def randoms(self, *shapes: Sequence[int]) -> list[Tensor]:
        return [self.random(*shape, seed=seed) for seed, shape in enumerate(shapes, start=1)]

    def packed(self) -> Packed:
        """Lays the tokens out as three examples, of which the second is one token long."""
        first = self.tokens // 3
        return Packed.of(torch.tensor([first, 1, self.tokens - first - 1]), self.device)

    def filled(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Builds a module, with random weights that keep the size of what passes through."""
        with torch.device("meta"):
            module = build().to(self.dtype)
        module.to_empty(device=self.device)
        for seed, weight in enumerate(module.parameters(), start=100):
            fan_in = weight.shape[1] if weight.ndim > 1 else 1
            weight.detach().copy_(self.random(*weight.shape, seed=seed) / fan_in**0.5)
        return module


@dataclass(frozen=True)
class Comparison:
    """A kernel and its reference, as functions of the same operands. Gradients are also taken of `weights`."""

    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    operands: Sequence[Tensor]
    weights: Sequence[Tensor] = ()

    @classmethod
    def of_forward(cls, module: nn.Module, forward: Callable[..., Tensor], inputs: Tensor) -> "Comparison":
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        return cls(partial(forward, module), module.forward, [inputs], trained)

    def error(self) -> float:
        """The largest relative error among the output and all gradients. It is NaN if one of them is."""
        found, expected = self._results(self.kernel), self._results(self.reference)
        errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(found, expected, strict=True)]
        return torch.stack(errors).max().item()

    def seconds(self, function: Callable[..., Tensor]) -> float:
        """The quickest of a few passes forward and back, so that the first one's compiling does not count."""
        leaves = [operand.clone().requires_grad_() for operand in self.operands]
        seconds = []
        for _ in range(_TIMED_CALLS):
            started = time.perf_counter()
            with torch.enable_grad():
                outputs = function(*leaves)
            gradients = torch.autograd.grad(outputs, [*leaves, *self.weights], outputs.detach())
            gradients[0].flatten()[0].item()  # waits for the device
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    def _results(self, function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [operand.clone().requires_grad_() for operand in self.operands]
        with torch.enable_grad():
            outputs = function(*leaves)
        gradient = Probe(outputs.device, outputs.dtype).random(*outputs.shape)
        return [outputs.detach().clone(), *torch.autograd.grad(outputs, [*leaves, *self.weights], gradient)]
