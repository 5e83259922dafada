"""safetensors files in blocks. The library writes only what is all in memory, and reads only local files."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from orchestrator.storage.location import Location

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BLOCK_BYTES = 2**24


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def safetensors_blocks(tensors: Mapping[str, LazyTensor]) -> Iterator[memoryview]:
    """Yields the bytes of the file, in order."""
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in widest_first:
        extent = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": extent}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield memoryview(struct.pack("<Q", len(encoded)) + encoded)
    for _, tensor in widest_first:
        for block in tensor.read().detach().reshape(-1).view(torch.uint8).split(_BLOCK_BYTES):
            yield block.cpu().numpy().data


class TensorFile:
    """Reads slices of flat tensors."""

    def __init__(self, location: Location) -> None:
        self._file = location.open()
        (header_bytes,) = struct.unpack("<Q", self._file.read(8))
        self._header = json.loads(self._file.read(header_bytes))
        self._data_start = 8 + header_bytes

    def read_into(self, destination: torch.Tensor, name: str, first_element: int) -> None:
        self._file.seek(self._data_start + self._header[name]["data_offsets"][0] + first_element * destination.itemsize)
        for block in destination.view(torch.uint8).split(_BLOCK_BYTES):
            host = block if block.is_cpu else torch.empty_like(block, device="cpu")
            self._file.readinto(host.numpy())
            block.copy_(host)

    def close(self) -> None:
        self._file.close()
