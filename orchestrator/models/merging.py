"""A model with its adapter merged in, computed one weight at a time."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from orchestrator.models.adapter_names import NAME, is_adapter_weight, name_without_adapter
from orchestrator.models.adapters import adapted_layers
from orchestrator.models.loading import ModelLoader
from orchestrator.models.quantization import quantized_layers
from orchestrator.models.saving import Whole
from orchestrator.models.tensor_files import LazyTensor
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError


def merged_tensors(loader: ModelLoader) -> dict[str, LazyTensor]:
    """Under the names of the model without an adapter. To be read in order, which is that of the stored weights.

    4-bit layers are coded and decoded first: the adapter was trained against those values.
    """
    model, stream = loader.model, _Stream(loader.base_values())
    layers, quantized = adapted_layers(model), quantized_layers(model)
    if any(hasattr(layer.get_base_layer(), "operands") for layer in layers.values()):
        raise JobError("an adapter cannot be merged into weights that are rounded to three values. Leave out --merge.")
    parameters = {name_without_adapter(n): it for n, it in model.named_parameters() if not is_adapter_weight(n)}

    def read(name: str) -> torch.Tensor:
        value, (layer, _, kind) = stream.take(name).to(loader.dtype), name.rpartition(".")
        if coder := quantized.get(parameters[name]):
            value = coder.unpack(coder.pack(value, value.device))
        if layer in layers:
            value = _merged(value.float(), kind, layer, layers[layer], loader.trained)
        return value.to(loader.dtype).contiguous()

    def lazy(name: str) -> LazyTensor:
        weight = parameters[name]
        shape = quantized[weight].full_shape if weight in quantized else weight.shape
        return LazyTensor(tuple(shape), loader.dtype, partial(read, name))

    order = dict.fromkeys([*(name for name in loader.stored_order() if name in parameters), *parameters])
    return {name: lazy(name) for name in order} | _buffers(loader)


def unmerged(loader: ModelLoader) -> Whole:
    """The value of each of the model's tensors, as a backend would give it. 4-bit weights come coded."""
    stream, quantized = _Stream(loader.base_values()), quantized_layers(loader.model)
    names = {weight: name for name, weight in loader.model.named_parameters()}

    def read(weight: torch.Tensor) -> torch.Tensor:
        name = names[weight]
        value = loader.trained[name]() if name in loader.trained else stream.take(name_without_adapter(name))
        return quantized[weight].pack(value, value.device) if weight in quantized else value.to(weight.dtype)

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
    """Holds only what has come before its turn."""

    def __init__(self, values: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._values = values
        self._early: dict[str, torch.Tensor] = {}

    def take(self, name: str) -> torch.Tensor:
        while name not in self._early and (item := next(self._values, None)):
            self._early[item[0]] = item[1]
        if name not in self._early:
            raise JobError(f"model.path lacks the weight {name}. Check that it is still the run's model.")
        return self._early.pop(name)


def _merged(
    value: torch.Tensor, kind: str, name: str, layer: BaseTunerLayer, trained: Mapping[str, Reader]
) -> torch.Tensor:
    def own(part: str) -> torch.Tensor:
        return trained[f"{name}.{part}"]().float()

    if kind == "bias":
        scales_outputs = hasattr(layer, "ia3_l") and not layer.is_feedforward
        return value * own(f"ia3_l.{NAME}").flatten() if scales_outputs else value
    weight = value.T if layer.fan_in_fan_out else value  # outputs × inputs
    if hasattr(layer, "ia3_l"):
        weight = weight * own(f"ia3_l.{NAME}")
    else:
        weight = weight.addmm(own(f"lora_B.{NAME}.weight"), own(f"lora_A.{NAME}.weight"), alpha=layer.scaling[NAME])
        if layer.use_dora[NAME]:
            weight *= (own(f"lora_magnitude_vector.{NAME}.weight") / weight.norm(dim=1))[:, None]
    return weight.T if layer.fan_in_fan_out else weight
