"""Pretrained weights under the model's own names, read one at a time."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from orchestrator.models.families.table import family_of
from orchestrator.models.layout import Layout
from orchestrator.models.quantization.formats import published_quantization
from orchestrator.models.quantization.published import StoredWeight, read_packed
from orchestrator.models.quantization.weight import QuantizedWeight
from orchestrator.models.towers import is_in_tower
from orchestrator.models.weight_files import Reader, fetch_weight_files, stored_tensors
from orchestrator.spec.errors import JobError
from orchestrator.spec.model import ModelSpec

_COMPUTED_BUFFERS = r"(inv_freq|position_ids|attn\.(masked_)?bias)$"
"""Older releases stored these, and the model now computes them."""
_STACKINGS = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
"""The conversions that only stack experts, and join each one's gate and up, as (operation, dimension)."""


class PretrainedWeights:
    """Applies transformers' rules for stored names: old spellings, a missing prefix, experts stored apart."""

    def __init__(self, spec: ModelSpec, model: PreTrainedModel) -> None:
        """Takes the model as it is before an adapter or quantization changes its names and shapes."""
        self._model = model
        self._outline = _Outline(model)
        self._plain: dict[str, Reader] = {}
        self._converted: dict[str, WeightConverter] = {}
        self.unused: list[str] = []
        """The stored tensors that the model has no place for."""
        self.layout = Layout()
        self._match(_readers(spec, model))

    def values(self, quantized: Mapping[str, QuantizedWeight]) -> Iterator[tuple[str, Tensor]]:
        """Reads each weight. Those that the model holds as they are published come packed, and all others as floats."""
        for name in self.names():
            if name in quantized and quantized[name].is_published:
                yield name, read_packed(self._quantized_sources(name), quantized[name])
            elif name in self._plain:
                yield name, _unless_unscaled(name, self._plain[name]())
            else:
                yield from self._convert(name)

    def names(self) -> list[str]:
        return [*self._plain, *self._converted]

    def reader(self, name: str) -> Reader | None:
        return self._plain.get(name)

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            self._plain.pop(name, None)

    def quantized_parts(self, name: str) -> int:
        """Gives a weight's `QuantizedWeight.parts`, or 0 if it cannot be taken from the files as it is quantized."""
        if not self._quantized_sources(name):
            return 0
        return len(self._converted[name].source_patterns) if name in self._converted else 1

    def has_separate_head(self) -> bool:
        """Tells whether the files hold a head of its own, though the config ties it to the embeddings."""
        head = getattr(self._model.get_output_embeddings(), "weight", None)
        names = [name for name, tensor in self._model.state_dict(keep_vars=True).items() if tensor is head]
        readers = [self._plain[name] for name in names if name in self._plain]
        return len(readers) > 1 and not torch.equal(readers[0](), readers[-1]())

    def _match(self, stored: dict[str, Reader]) -> None:
        model = self._model
        wanted = model.state_dict()
        prefix = f"{model.base_model_prefix}."
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted:
                own_name = family_of(model.config).stored_names.get(key, key)
                if own_name in wanted:
                    self._plain[own_name] = self._oriented(own_name, stored[key])
                else:
                    self._set_aside(key, name, stored[key])
            elif pattern is None:
                self._plain[name] = self._oriented(name, stored[key])
                # A missing or surplus prefix comes from another class, such as that of the model without its head.
                if key.removeprefix(prefix) != name.removeprefix(prefix):
                    self.layout.renamed[name] = key
            else:
                if name not in self._converted:
                    rule = next(converter for converter in converters if pattern in converter.source_patterns)
                    self._converted[name] = copy.deepcopy(rule)
                self._converted[name].add_tensor(name, key, pattern, stored[key])
        keys = {id(read): key for key, read in stored.items()}
        for name, converter in self._converted.items():
            if experts := _stacked_sources(converter):
                self.layout.stored_apart[name] = [[keys[id(read)] for read in parts] for parts in experts]

    def _set_aside(self, key: str, name: str, read: Reader) -> None:
        """Takes a tensor that the model has no place for, with its stored name and its name after renaming."""
        if re.search(_COMPUTED_BUFFERS, key):
            return
        ignored = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        is_ignored = any(re.search(pattern, key) for pattern in ignored)
        if is_ignored or is_in_tower(self._model, key) or is_in_tower(self._model, name):
            self.layout.carried[key] = read
        else:
            self.unused.append(key)

    def _oriented(self, name: str, read: Reader) -> Reader:
        """Quantized weights are stored as [outputs, inputs], also where the model has them the other way round."""
        if not isinstance(read, StoredWeight):
            return read
        module = self._model.get_submodule(name.rpartition(".")[0])
        return replace(read, transposed=isinstance(module, Conv1D) or getattr(module, "is_transposed", False))

    def _convert(self, first_name: str) -> Iterator[tuple[str, Tensor]]:
        converted = self._converted[first_name].convert(first_name, model=self._outline, config=self._model.config)
        for name, value in converted.items():
            yield name, _unless_unscaled(name, value[0] if isinstance(value, list) else value)

    def _quantized_sources(self, name: str) -> list[StoredWeight]:
        """Lists the stored tensors that make up a weight, expert by expert, provided that all are quantized."""
        sources: list[Reader] = []
        if name in self._plain:
            sources = [self._plain[name]]
        elif name in self._converted:
            sources = [source for parts in _stacked_sources(self._converted[name]) for source in parts]
        quantized = [source for source in sources if isinstance(source, StoredWeight)]
        return quantized if len(quantized) == len(sources) else []


class _Outline:
    """Stands in for the model in transformers' conversions, which ask it for its parameters' original shapes."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._parameters = {name: torch.empty_like(value, device="meta") for name, value in model.state_dict().items()}

    def get_parameter(self, name: str) -> Tensor:
        return self._parameters[name]


def _readers(spec: ModelSpec, model: PreTrainedModel) -> dict[str, Reader]:
    """Gives the files' tensors by their stored names. The codes and scales of a quantized weight count as one."""
    stored: dict[str, Reader] = {}
    for path in fetch_weight_files(spec):
        stored |= stored_tensors(path)
    if published := published_quantization(model.config):
        for weight in published.take_weights(stored):
            stored[weight.key] = replace(weight, dtype=model.dtype)
    return stored


def _unless_unscaled(name: str, value: Tensor) -> Tensor:
    """FP8 codes have the shape of their weight, so without their scales they would load and be far too large."""
    if value.is_floating_point() and value.dtype.itemsize == 1:
        raise JobError(
            f"model.path: the stored {name} is in FP8, but has no scales that the quantization_config in config.json "
            "accounts for. Download the model again, or use the model that it was made from."
        )
    return value


def _stacked_sources(converter: WeightConverter) -> list[tuple[Reader, ...]]:
    """Gives each expert's parts. It is empty for a conversion that moves values within a matrix."""
    if [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations] not in _STACKINGS:
        return []
    parts = [converter.collected_tensors.get(pattern, []) for pattern in converter.source_patterns]
    return list(zip(*parts, strict=False))
