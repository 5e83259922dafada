"""Writing `model/` for plain transformers or PEFT, one tensor at a time."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers import PreTrainedModel

from orchestrator.models.adapter_names import is_adapter_weight, name_in_peft_file, name_without_adapter
from orchestrator.models.adapters import adapter_config
from orchestrator.models.families.table import family_of
from orchestrator.models.heads import SCALE, head_modules, is_classifier, scaled_weights
from orchestrator.models.layout import Layout
from orchestrator.models.quantization.formats import remove_quantization
from orchestrator.models.quantization.layers import quantized_weights
from orchestrator.models.quantization.weight import QuantizedWeight
from orchestrator.models.tensor_files import LazyTensor, safetensors_blocks
from orchestrator.spec.json_text import to_json
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.location import Location

_SHARD_BYTES = 5 * 10**9

Whole = Callable[[torch.Tensor], LazyTensor]


def save_model(
    model: PreTrainedModel, spec: ModelSpec, layout: Layout, folder: Location, whole: Whole, writes: bool
) -> None:
    """All ranks call this, as reading a sharded weight is a collective call; one of them `writes`."""
    stored = model.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in stored}
    if (config := adapter_config(model)) is None:
        save_whole_model(model, {name: whole(tensor) for name, tensor in tensors.items()}, layout, folder, writes)
        return
    config = copy.deepcopy(config)
    config.inference_mode = True
    config.base_model_name_or_path, config.revision = spec.path, spec.revision
    also_trained = config.modules_to_save or []
    config.modules_to_save = [*head_modules(model), *also_trained] or None
    if spec.init == "random":  # this base exists nowhere else
        quantized = quantized_weights(model)
        base = {
            name_without_adapter(name): _unpacked(whole(tensor), quantized.get(tensor))
            for name, tensor in tensors.items()
            if not is_adapter_weight(name)
        }
        save_whole_model(model, base, layout, folder / "base", writes)
        config.base_model_name_or_path, config.revision = str(folder / "base"), None
    trained = _on_own_scale(model, {name: whole(tensor) for name, tensor in tensors.items() if tensor.requires_grad})
    adapter = {name_in_peft_file(name): tensor for name, tensor in trained.items()}
    for module in also_trained:  # PEFT loads each with its buffers, and a tied weight under each of its names
        for name, tensor in model.get_submodule(module).state_dict(prefix=f"{module}.", keep_vars=True).items():
            adapter[name_in_peft_file(name)] = whole(tensor)
    _save_tensors(adapter, folder / "adapter_model.safetensors", writes)
    if writes:
        with staged_into(folder) as scratch:
            config.save_pretrained(scratch)
            if is_classifier(model):  # its labels and its padding token
                _save_config(model, scratch)


def _on_own_scale(model: PreTrainedModel, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A scaled head is saved in fp32, as it may be too large for fp16."""

    def scaled(tensor: LazyTensor, scale: float) -> LazyTensor:
        return LazyTensor(tensor.shape, torch.float32, lambda: tensor.read().float() * scale)

    return tensors | {name: scaled(tensors[name], scale) for name, scale in scaled_weights(model).items()}


def _unpacked(tensor: LazyTensor, weight: QuantizedWeight | None) -> LazyTensor:
    if weight is None:
        return tensor
    return LazyTensor(tuple(weight.shape), tensor.dtype, lambda: weight.unpack(tensor.read()))


@contextmanager
def staged_into(folder: Location) -> Iterator[str]:
    """A local folder for libraries to save into, whose files are then copied to `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        yield scratch
        for path in Path(scratch).rglob("*"):
            if path.is_file():
                (folder / path.relative_to(scratch).as_posix()).copy_from(Location(str(path)))


def save_whole_model(
    model: PreTrainedModel, tensors: dict[str, LazyTensor], layout: Layout, folder: Location, writes: bool
) -> None:
    tensors = layout.as_stored(_on_own_scale(model, tensors))
    # A tensor above the limit would be written ahead of its turn, and those who stream tensors rely on their order.
    shard_bytes = max(_SHARD_BYTES, *(tensor.nbytes for tensor in tensors.values()))
    if writes:  # they come last, so the other ranks still read the model's tensors in the same order
        tensors |= layout.carried_tensors()
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        _save_tensors({name: tensors[name] for name in names}, folder / file, writes)
    if not writes:
        return
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write(to_json(index, indent=2))
    with staged_into(folder) as scratch:
        _save_config(model, scratch, with_weights=True)


def _save_config(model: PreTrainedModel, folder: str, with_weights: bool = False) -> None:
    """Weights are never written quantized. An adapter's config is for its base, which may be."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    vars(config).pop(SCALE, None)
    if with_weights:
        remove_quantization(config)
    if save_code := family_of(config).save_code:
        save_code(config, folder)
    config.save_pretrained(folder)


def _save_tensors(tensors: Mapping[str, LazyTensor], file: Location, writes: bool) -> None:
    with file.create() if writes else pa.MockOutputStream() as stream:
        for block in safetensors_blocks(tensors):
            stream.write(block)
