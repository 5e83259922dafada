"""`plan.offload_activations`: the input of each checkpointed layer leaves the device until the backward pass."""

import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from orchestrator.spec.errors import RunError

BLOCK_BYTES = 2**24
"""Tensors travel in blocks of this size. torch rounds pinned memory up to a power of two, which could double them."""


class Store(ABC):
    """A place for tensors of bytes. Its copies may go on beside the device's other work, until `wait`."""

    prefetches = False
    """Whether a tensor is brought back one layer early, which takes its memory for longer."""

    @abstractmethod
    def put(self, content: Tensor) -> Any:
        """Gives what `get` needs. The place is freed with that."""

    @abstractmethod
    def get(self, stored: Any, destination: Tensor) -> None: ...

    def wait(self) -> None:
        return


class RamStore(Store):
    """Pinned RAM, reached on a side stream."""

    prefetches = True

    def __init__(self, device: torch.device) -> None:
        self._pins = device.type != "cpu"
        self._streams = torch.get_device_module(device)
        self._side_stream = self._streams.Stream()

    def put(self, content: Tensor) -> list[Tensor]:
        with self._on_the_side():
            return [
                torch.empty(len(block), dtype=torch.uint8, pin_memory=self._pins).copy_(block, non_blocking=True)
                for block in content.split(BLOCK_BYTES)
            ]

    def get(self, stored: list[Tensor], destination: Tensor) -> None:
        with self._on_the_side():
            for target, block in zip(destination.split(BLOCK_BYTES), stored, strict=True):
                target.copy_(block, non_blocking=True)

    def wait(self) -> None:
        self._streams.current_stream().wait_stream(self._side_stream)

    @contextmanager
    def _on_the_side(self) -> Iterator[None]:
        self._side_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side_stream):
            yield


class DiskStore(Store):
    """One file for each tensor. It has no name, so even a kill frees its space."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def put(self, content: Tensor) -> Any:
        with self._explaining():
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (it is closed when it has been read)
            for block in content.split(BLOCK_BYTES):
                file.write(block.cpu().numpy().data)
            file.seek(0)
        return file

    def get(self, stored: Any, destination: Tensor) -> None:
        with self._explaining(), stored:
            for target in destination.split(BLOCK_BYTES):
                in_ram = target if target.is_cpu else torch.empty_like(target, device="cpu")
                stored.readinto(in_ram.numpy().data)
                target.copy_(in_ram)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"resources.nvme_path: activations cannot be kept in {self._folder} ({error.strerror}). Name a folder "
                "with room on every node. The same command resumes."
            ) from None


class ActivationOffload:
    """Gradient checkpointing that keeps each layer's input in a store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._newest: Callable[[], _Offloaded | None] = lambda: None

    def checkpoint(self, forward: Callable[..., Any], hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        """Other arguments, such as masks and positions, are shared by all layers and stay where they are."""
        if not torch.is_grad_enabled():
            return forward(hidden, *arguments, **options)
        identity = id(hidden)  # a saved tensor keeps its hooks alive, so they must not hold the tensor

        def pack(tensor: Tensor) -> Any:
            if id(tensor) != identity:
                return tensor
            offloaded = _Offloaded(tensor, self._store, previous=self._newest)
            self._newest = weakref.ref(offloaded)
            return offloaded

        try:
            with saved_tensors_hooks(pack, _unpack):
                return checkpoint(forward, hidden, *arguments, use_reentrant=False, **options)
        finally:
            self._store.wait()  # the copy went on beside the layer, and now the input's memory may be used again


def _unpack(packed: Any) -> Tensor:
    return packed.take() if isinstance(packed, _Offloaded) else packed


class _Offloaded:
    def __init__(self, tensor: Tensor, store: Store, previous: Callable[[], "_Offloaded | None"]) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._store = store
        self._previous = previous
        self._stored = store.put(_bytes_of(tensor.detach().contiguous()))
        self._fetched: Tensor | None = None

    def take(self) -> Tensor:
        """Gives the tensor back, once."""
        tensor = self._fetch()
        self._fetched = None
        self._store.wait()
        previous = self._previous()
        if previous and self._store.prefetches:
            previous._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._store.get(self._stored, _bytes_of(self._fetched))
            self._stored = None
        return self._fetched


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
