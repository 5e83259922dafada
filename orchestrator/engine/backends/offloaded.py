"""`zero: 0` with `offload_optimizer: cpu`: master weights and optimizer state wait in RAM, and nothing else does.

Gradients are summed on the device. At the step each parameter's state visits the device, where the job's own optimizer
updates it, while the state of the next one arrives and that of the last one leaves. So the update is that of a plan
without offload, for every optimizer, and the CPU computes nothing.
"""

import mmap
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from orchestrator.engine.backends.base import StateSlice
from orchestrator.engine.backends.plain import PlainBackend
from orchestrator.engine.ranks import Ranks
from orchestrator.models.network import Network
from orchestrator.spec.train import TrainSpec


class OffloadedBackend(PlainBackend):
    def __init__(self, network: Network, train: TrainSpec, ranks: Ranks) -> None:
        self._streams = torch.get_device_module(ranks.device)
        self._arriving = self._streams.Stream()
        self._leaving = self._streams.Stream()
        self._pins = ranks.device.type == "cuda"
        self._homes: dict[tuple[str, str], Tensor] = {}
        """The place in RAM of each tensor, by its parameter's name and its own key."""
        super().__init__(network, train, ranks)

    def state(self, *, to_overwrite: bool = False) -> Iterator[list[StateSlice]]:
        self._streams.synchronize()
        return super().state(to_overwrite=to_overwrite)

    def close(self) -> None:
        self._streams.synchronize()
        if self._pins:
            for home in self._homes.values():
                torch.cuda.cudart().cudaHostUnregister(home.data_ptr())
        self._homes.clear()
        super().close()

    def _new_master(self, name: str, weight: nn.Parameter) -> Tensor:
        return self._home_of(name, "weight", weight.shape, torch.float32).copy_(weight.detach()).detach()

    def _update(self, gradients: dict[str, Tensor]) -> None:
        """All device memory is taken and freed on the computing stream, which waits for the copies that use it."""
        computing = self._streams.current_stream()
        names = list(gradients)
        on_their_way_out: list[Tensor] = []
        self._bring(names[0])
        for name, following in zip(names, [*names[1:], None], strict=True):
            computing.wait_stream(self._arriving)
            if following:
                self._bring(following)
            master = self._masters[name]
            master.grad = gradients.pop(name)
            self.optimizer.step()  # it passes over the tensors that have no gradient
            master.grad = None
            if master is not self._weights[name]:
                self._weights[name].detach().copy_(master)
            computing.wait_stream(self._leaving)
            on_their_way_out.clear()
            on_their_way_out += self._send_home(name)
        computing.wait_stream(self._leaving)

    def _travellers(self, name: str) -> dict[str, Tensor]:
        """Gives a parameter's state, which its first update creates, and its master if that is not the weight."""
        master = self._masters[name]
        tensors = {key: tensor for key, (tensor, _) in self.optimizer.state_of(master).items()}
        if master is not self._weights[name]:
            tensors["weight"] = master
        return tensors

    def _bring(self, name: str) -> None:
        for tensor in self._travellers(name).values():
            on_device = torch.empty_like(tensor, device=self._ranks.device)
            self._arriving.wait_stream(self._streams.current_stream())
            with self._streams.stream(self._arriving):
                tensor.data = on_device.copy_(tensor, non_blocking=True)

    def _send_home(self, name: str) -> list[Tensor]:
        """Gives the copies on the device, which must be kept until they have been read."""
        on_device = []
        self._leaving.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._leaving):
            for key, tensor in self._travellers(name).items():
                on_device.append(tensor.data)
                tensor.data = self._home_of(name, key, tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        return on_device

    def _home_of(self, name: str, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Pins whole pages of its own. torch's pinned memory would round each tensor up to a power of two."""
        if (name, key) not in self._homes:
            pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
            home = torch.frombuffer(pages, dtype=dtype).view(shape)
            if self._pins:
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(home.data_ptr(), home.nbytes, 0))
            self._homes[name, key] = home
        return self._homes[name, key]
