"""How a quantized weight lies in one flat parameter, whatever its format."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 4
"""Every field takes a multiple of this many bytes, so that it can be viewed in its own dtype and in the model's."""


class Field(NamedTuple):
    """One of the tensors that a quantized matrix consists of, such as its codes or its scales."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Format(ABC):
    """A way to store a matrix of shape [outputs, inputs] in few bits."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call this format."""

    @abstractmethod
    def fields(self, rows: int, columns: int) -> list[Field]:
        """Describes the tensors that one matrix consists of."""

    @abstractmethod
    def dequantize(self, fields: list[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Turns fields of shape [matrices, *field.shape] into values of shape [matrices, rows, columns].

        The planner traces this on tensors without values.
        """

    def quantize(self, matrix: Tensor, fields: list[Tensor], dtype: torch.dtype) -> None:
        """Fills the fields of one matrix, after rounding it to `dtype`. Most formats are only ever read."""
        raise NotImplementedError(f"weights cannot be quantized to {self.name}")


@dataclass(frozen=True)
class QuantizedWeight:
    """Describes a flat parameter that holds a quantized weight: field after field, viewed as the model's dtype.

    ZeRO therefore shards, gathers and offloads codes and scales like any frozen parameter, and DeepSpeed's cast to the
    model's dtype changes no bit of them. The formats' own layers keep their scales on every rank, and their backward
    passes hold on to each gathered weight.
    """

    format: Format
    shape: torch.Size
    """The shape of the unquantized parameter: [outputs, inputs], or [experts, outputs, inputs]."""
    dtype: torch.dtype
    transposed: bool = False
    """Whether the last two dimensions of `shape` are [inputs, outputs] instead, as in GPT-2 and gpt-oss."""
    parts: int = 1
    """How many matrices, each quantized alone, make up an expert's outputs. Gate and up are often published apart."""
    is_published: bool = False
    """Whether the model's files hold the weight in this format. Otherwise it is quantized as it is read."""

    @property
    def out_features(self) -> int:
        return self.shape[-1] if self.transposed else self.shape[-2]

    @property
    def in_features(self) -> int:
        return self.shape[-2] if self.transposed else self.shape[-1]

    @property
    def experts(self) -> int:
        """The number of experts, which is 1 for a linear layer."""
        return math.prod(self.shape[:-2])

    @property
    def part_shape(self) -> tuple[int, int]:
        return self.out_features // self.parts, self.in_features

    @property
    def nbytes(self) -> int:
        return sum(_aligned(self._nbytes_of(field)) for field in self.format.fields(*self.part_shape))

    @property
    def stored_shape(self) -> torch.Size:
        """The shape in which the weight is read: a published one comes as the flat parameter's bytes."""
        return torch.Size([self.nbytes]) if self.is_published else self.shape

    def fields(self, packed: Tensor) -> list[Tensor]:
        """Gives views into `packed`, each of shape [experts * parts, *field.shape]."""
        content = packed.detach().view(torch.uint8)
        views = []
        start = 0
        for field in self.format.fields(*self.part_shape):
            size = self._nbytes_of(field)
            views.append(content[start : start + size].view(field.dtype).view(-1, *field.shape))
            start += _aligned(size)
        return views

    def matrices(self, packed: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Dequantizes the experts from `start` to `stop`, and no others, as [experts, outputs, inputs]."""
        if stop is None:
            stop = self.experts
        fields = [field[start * self.parts : stop * self.parts] for field in self.fields(packed)]
        values = self.format.dequantize(fields, *self.part_shape, self.dtype)
        return values.reshape(-1, self.out_features, self.in_features)

    def unpack(self, packed: Tensor) -> Tensor:
        """Dequantizes the whole weight, in the shape of the unquantized parameter."""
        values = self.matrices(packed).view(*self.shape[:-2], self.out_features, self.in_features)
        return values.mT if self.transposed else values

    def pack(self, value: Tensor, device: torch.device) -> Tensor:
        """Turns a value of `stored_shape` into the flat parameter's. It is quantized on the device, in pieces."""
        if self.is_published:
            return value.to(device).view(self.dtype)
        packed = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        fields = self.fields(packed)
        if self.transposed:
            value = value.mT
        for index, matrix in enumerate(value.reshape(-1, *self.part_shape)):
            self.format.quantize(matrix, [field[index] for field in fields], self.dtype)
        return packed.view(self.dtype)

    def _nbytes_of(self, field: Field) -> int:
        return self.experts * self.parts * math.prod(field.shape) * field.dtype.itemsize


def scale_groups(values: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """Multiplies `values` [..., columns] in place by `scales` [..., groups]. The last group may be shorter."""
    groups = values.shape[-1] // group_size
    whole = groups * group_size
    values[..., :whole].unflatten(-1, (groups, group_size)).mul_(scales[..., :groups, None])
    if whole < values.shape[-1]:
        values[..., whole:].mul_(scales[..., groups:])
    return values


def look_up_pairs(codes: Tensor, values: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """Turns bytes [..., n] into the `values` that their halves stand for [..., 2n], the low half first."""
    table = _pair_table(values, dtype, codes.device)
    return table.index_select(0, codes.reshape(-1).int()).view(dtype).view(*codes.shape[:-1], -1)


def _pair_table(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each of its 256 integers holds the bits of two values, so that one look-up serves both."""
    singles = torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
    pairs = torch.stack([singles.repeat(16), singles.repeat_interleave(16)], dim=1)
    return pairs.view(torch.int64 if dtype.itemsize == 4 else torch.int32).view(256)


def _aligned(nbytes: int) -> int:
    return math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT
