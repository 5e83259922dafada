"""A model with its adapter merged in, computed one weight at a time."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from orchestrator.models.adapter_names import NAME, is_adapter_weight, name_without_adapter
from orchestrator.models.adapters import adapted_layers
from orchestrator.models.experts.lora import adapted_experts
from orchestrator.models.loading import ModelLoader
from orchestrator.models.quantization.layers import quantized_weights
from orchestrator.models.saving import Whole
from orchestrator.models.tensor_files import LazyTensor
from orchestrator.models.token_rows import tables_with_rows
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError


def merged_tensors(loader: ModelLoader) -> dict[str, LazyTensor]:
    """Gives the tensors under the names of the model without an adapter.

    They are to be read in order, which is that of the stored weights. Quantized weights are dequantized, and the
    adapter is merged into those values, as it was trained against them.
    """
    model = loader.model
    stream = _Stream(loader.base_values())
    layers = adapted_layers(model)
    experts = adapted_experts(model)
    tables = tables_with_rows(model)
    trained = {model.get_parameter(name): reader for name, reader in loader.trained.items()}
    quantized = quantized_weights(model)
    if any(hasattr(layer.get_base_layer(), "operands") for layer in layers.values()):
        raise JobError("an adapter cannot be merged into weights that are rounded to three values. Leave out --merge.")
    parameters = {
        name_without_adapter(name): parameter
        for name, parameter in model.named_parameters()
        if not is_adapter_weight(name)
    }

    def read(name: str) -> torch.Tensor:
        value = stream.take(name)
        if weight := quantized.get(parameters[name]):
            value = weight.unpack(weight.pack(value, value.device))
        value = value.to(loader.dtype)
        layer_name, _, kind = name.rpartition(".")
        if lora := experts.get(name):
            value = lora.merged(value, trained[lora.a](), trained[lora.b]())
        elif table := tables.get(name):
            value = value.index_copy(0, table.token_ids, trained[table.token_rows]().to(value.dtype))
        elif layer_name in layers:
            value = _merged(value.float(), kind, layer_name, layers[layer_name], loader.trained)
        return value.to(loader.dtype).contiguous()

    def lazy(name: str) -> LazyTensor:
        parameter = parameters[name]
        shape = quantized[parameter].shape if parameter in quantized else parameter.shape
        return LazyTensor(tuple(shape), loader.dtype, partial(read, name))

    stored_first = [name for name in loader.stored_order() if name in parameters]
    order = dict.fromkeys([*stored_first, *parameters])
    return {name: lazy(name) for name in order} | _buffers(loader)


def unmerged(loader: ModelLoader) -> Whole:
    """Gives the value of each of the model's tensors as a backend would, and so quantized weights packed."""
    stream = _Stream(loader.base_values())
    quantized = quantized_weights(loader.model)
    names = {parameter: name for name, parameter in loader.model.named_parameters()}

    def read(parameter: torch.Tensor) -> torch.Tensor:
        name = names[parameter]
        value = loader.trained[name]() if name in loader.trained else stream.take(name_without_adapter(name))
        if parameter in quantized:
            return quantized[parameter].pack(value, value.device)
        return value.to(parameter.dtype)

    def whole(tensor: torch.Tensor) -> LazyTensor:
        if tensor not in names:
            return LazyTensor.of(tensor)
        return LazyTensor(tuple(tensor.shape), tensor.dtype, partial(read, tensor))

    return whole


def _buffers(loader: ModelLoader) -> dict[str, LazyTensor]:
    stored = loader.model.state_dict()
    buffers = {name: buffer for name, buffer in loader.model.named_buffers() if name in stored}
    return {name: LazyTensor.of(loader.stored_buffer(name, buffer)) for name, buffer in buffers.items()}


class _Stream:
    """Hands out streamed values by name. It holds only those that have come before their turn."""

    def __init__(self, values: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._values = values
        self._early: dict[str, torch.Tensor] = {}

    def take(self, name: str) -> torch.Tensor:
        if name in self._early:
            return self._early.pop(name)
        for next_name, value in self._values:
            if next_name == name:
                return value
            self._early[next_name] = value
        raise JobError(f"model.path lacks the weight {name}. Check that it is still the run's model.")


def _merged(
    value: torch.Tensor, kind: str, name: str, layer: BaseTunerLayer, trained: Mapping[str, Reader]
) -> torch.Tensor:
    """Applies the adapter of the layer `name` to `value`, which is that layer's "weight" or "bias", as `kind` says."""

    def adapter_weight(part: str) -> torch.Tensor:
        return trained[f"{name}.{part}"]().float()

    is_ia3 = hasattr(layer, "ia3_l")
    if kind == "bias":
        if is_ia3 and not layer.is_feedforward:
            return value * adapter_weight(f"ia3_l.{NAME}").flatten()
        return value
    weight = value.T if layer.fan_in_fan_out else value  # [outputs, inputs]
    if is_ia3:
        weight = weight * adapter_weight(f"ia3_l.{NAME}")
    else:
        up = adapter_weight(f"lora_B.{NAME}.weight")
        down = adapter_weight(f"lora_A.{NAME}.weight")
        weight = weight.addmm(up, down, alpha=layer.scaling[NAME])
        if layer.use_dora[NAME]:
            magnitudes = adapter_weight(f"lora_magnitude_vector.{NAME}.weight")
            weight *= (magnitudes / weight.norm(dim=1))[:, None]
    return weight.T if layer.fan_in_fan_out else weight
