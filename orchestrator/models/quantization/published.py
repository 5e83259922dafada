"""What a format must tell about a model that is published in it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import AfterValidator
from torch import Tensor
from transformers.quantizers.quantizers_utils import should_convert_module

from orchestrator.models.quantization.weight import Format, QuantizedWeight
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError


def checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
    return pattern


SkippedModules = list[Annotated[str, AfterValidator(checked_pattern)]] | None
"""One of transformers' lists of the modules that are not quantized."""


class Layer(NamedTuple):
    """A linear layer, or all experts of a layer, as far as a `quantization_config` can tell them apart."""

    name: str
    is_experts: bool = False
    is_stored_as_linear: bool = True
    """Most experts are published as linear layers, one by one. Some quantizers know no other kind of module."""


class StoredMatrices(NamedTuple):
    """One quantized tensor of a model's files."""

    shape: tuple[int, ...]
    """[outputs, inputs], or [experts, outputs, inputs]."""
    fields: list[Tensor]
    """The format's fields, in its order and dtypes. Only their numbers of elements matter, not their shapes."""


@dataclass(frozen=True)
class StoredWeight:
    """A quantized tensor that has not been read yet. Like any `Reader`, it can be called for its values."""

    key: str
    """The name that it would be stored under if it were not quantized."""
    format: Format
    read: Callable[[], StoredMatrices]
    dtype: torch.dtype = torch.float32
    """The dtype that it is dequantized to."""
    transposed: bool = False
    """Whether the model has the weight as [..., inputs, outputs]. No format stores it so."""

    def __call__(self) -> Tensor:
        shape, fields = self._read_checked()
        values = self.format.dequantize(fields, shape[-2], shape[-1], self.dtype).reshape(shape)
        return values.mT if self.transposed else values

    def copy_into(self, fields: list[Tensor], rows: int, columns: int) -> None:
        """Fills views of a flat parameter, each of shape [matrices, *field.shape]."""
        shape, stored = self._read_checked()
        matrices = len(fields[0])
        if (math.prod(shape[:-2]), *shape[-2:]) != (matrices, rows, columns):
            wanted = [rows, columns] if matrices == 1 else [matrices, rows, columns]
            raise JobError(
                f"model.path: the stored {self.key} has shape {list(shape)}, but the config asks for {wanted}. "
                "Check model.config, or set model.init: random."
            )
        for field, value in zip(fields, stored, strict=True):
            field.copy_(value)

    def _read_checked(self) -> StoredMatrices:
        shape, stored = self.read()
        matrices = math.prod(shape[:-2])
        fields = []
        for field, value in zip(self.format.fields(shape[-2], shape[-1]), stored, strict=True):
            if value.dtype != field.dtype or value.numel() != matrices * math.prod(field.shape):
                raise not_as_configured(self.key, self.format)
            fields.append(value.reshape(matrices, *field.shape))
        return StoredMatrices(shape, fields)


def read_packed(sources: list[StoredWeight], weight: QuantizedWeight) -> Tensor:
    """Gives the bytes of a flat parameter, from one stored tensor or from one for each part of each expert."""
    packed = torch.zeros(weight.nbytes, dtype=torch.uint8)
    fields = weight.fields(packed)
    matrices = len(fields[0])
    if len(sources) not in (1, matrices):
        raise JobError(
            f"model.path: the files hold {len(sources)} matrices beside {sources[0].key}, but the config asks for "
            f"{matrices}. Check model.config, or download the model again."
        )
    each = matrices // len(sources)
    for index, source in enumerate(sources):
        source.copy_into([field[index * each : (index + 1) * each] for field in fields], *weight.part_shape)
    return packed


class PublishedQuantization(ABC):
    """The `quantization_config` of a model. Its constructor takes that dictionary, and refuses what it cannot read."""

    format: Format
    loading_config: str | None = None
    """Python for the `quantization_config` with which transformers loads the model as it is trained here."""

    @abstractmethod
    def quantizes(self, layer: Layer) -> bool:
        """Tells from the config alone whether the files hold this layer quantized."""

    @abstractmethod
    def take_weights(self, stored: dict[str, Reader]) -> list[StoredWeight]:
        """Removes from `stored` the tensors that make up quantized weights, and gives those weights."""

    def leaves_to_nf4(self, layer: Layer) -> bool:
        """Tells whether `model.quantization: nf4` applies to this layer, rather than its published form."""
        raise JobError(
            f"model.quantization: this model is published in {self.format.name}, and rounding it again to NF4 would "
            "lose accuracy and save no memory. Remove model.quantization: the weights stay in 4 bits without it."
        )


def unsupported(what: str) -> JobError:
    return JobError(
        f"model.path: this model is quantized with {what}, which cannot be trained here. Use the model that it was "
        "made from, with model.quantization: nf4 to keep it in 4 bits; or one that is published in bitsandbytes "
        "4-bit, MXFP4, FP8 or compressed-tensors int4."
    )


def not_as_configured(key: str, format: Format) -> JobError:
    return JobError(
        f"model.path: the stored {key} is not in {format.name} as the quantization_config in config.json describes "
        "it. Download the model again, or use the model that it was made from."
    )


def take_tensor(stored: dict[str, Reader], key: str) -> Reader:
    """Removes a tensor that a quantized weight cannot do without."""
    if key not in stored:
        raise JobError(f"model.path: the files lack {key}, a part of a quantized weight. Download the model again.")
    return stored.pop(key)


def is_skipped(layer: Layer, skipped: SkippedModules) -> bool:
    patterns = [without_wrapper(pattern) for pattern in skipped or ()]
    return not should_convert_module(without_wrapper(layer.name), patterns)


def without_wrapper(module: str) -> str:
    """Gives a module the name that it has in a model without towers. Releases have spelled the prefix in three ways."""
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", module)
