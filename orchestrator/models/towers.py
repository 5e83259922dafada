"""Towers: the parts of a multimodal model that only images or sounds pass through, with their projectors.

Such a model is built as the class that it is published as, so that its weights and its adapter have the names that its
users load. Its towers are then taken out of the skeleton. Nothing adapts, loads or counts them, and saving copies their
weights from the base model's files.
"""

import inspect
from collections.abc import Iterable
from functools import partial

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

from orchestrator.models.heads import head_modules
from orchestrator.models.seeded import random_weights
from orchestrator.models.weight_files import Reader

Tower = nn.Module | nn.Parameter

# Where the decoder is in the class that holds the language model alone, and in releases of transformers before 4.52.
_OTHER_DECODER_PATHS = ("language_model.model.", "model.")


def is_published_with_towers(config: PreTrainedConfig) -> bool:
    """Says whether to build the multimodal class. For some configs, `AutoModelForCausalLM` builds a text-only one."""
    if config.is_encoder_decoder or config.get_text_config() is config:
        return False
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return False
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or not config.architectures:
        return True
    return MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)].__name__ in config.architectures


def remove_towers(model: PreTrainedModel) -> None:
    """Takes out whatever has weights and lies beside the language model, except for the head."""
    path = _language_model_path(model)
    if path is None:
        return
    heads = [model.get_output_embeddings(), *head_modules(model).values()]
    towers: dict[str, Tower] = {}
    parent: nn.Module = model
    prefix = ""
    for step in path.split("."):
        for name, weight in parent.named_parameters(recurse=False):
            towers[prefix + name] = weight
        for name, child in parent.named_children():
            if name != step and child not in heads and _is_tower(child):
                towers[prefix + name] = child
        parent = parent.get_submodule(step)
        prefix += f"{step}."
    for name in towers:
        _put(model, name, None)
    vars(model)["removed_towers"] = towers


def random_towers(twin: PreTrainedModel, seed: int) -> dict[str, Reader]:
    """Draws the towers of a model that is trained from scratch. It puts them back into `twin`, a spare skeleton."""
    language_model = twin.state_dict()
    for name, tower in removed_towers(twin).items():
        _put(twin, name, tower)

    def draw(name: str) -> torch.Tensor:
        return dict(random_weights(twin, seed, {name}))[name]

    readers: dict[str, Reader] = {}
    for name, tensor in twin.state_dict().items():
        if name not in language_model:
            readers[name] = partial(draw, name) if tensor.is_meta else tensor.clone
    return readers


def removed_towers(model: nn.Module) -> dict[str, Tower]:
    """Returns the weightless towers, by the names that they had in the model."""
    return vars(model).get("removed_towers", {})


def is_in_tower(model: nn.Module, name: str) -> bool:
    """Takes a module's or a tensor's name, with or without the base model's prefix, as checkpoints differ in that."""
    outermost = name.split(".")[:2]
    return any(tower.rpartition(".")[2] in outermost for tower in removed_towers(model))


def names_in_published_class(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """Maps names from the class that holds this language model alone to the model's own. Others map to themselves."""
    translated = {name: name for name in names}
    if not removed_towers(model):
        return translated
    paths = {module: path for path, module in model.named_modules()}
    decoder = paths[model.get_input_embeddings()].rpartition(".")[0]
    head = model.get_output_embeddings()
    own_starts = tuple(f"{path}." for path in paths.values() if path.count(".") == 1)
    for name in translated:
        if name.startswith(own_starts) or is_in_tower(model, name):
            continue
        for prefix in _OTHER_DECODER_PATHS:
            if name.startswith(prefix):
                translated[name] = f"{decoder}.{name.removeprefix(prefix)}"
        if head is not None and name.startswith("lm_head."):
            translated[name] = paths[head] + name.removeprefix("lm_head")
    return translated


def _language_model_path(model: PreTrainedModel) -> str | None:
    """Finds the outermost model inside this one that is built from the text config."""
    text_config = model.config.get_text_config()
    # A model's own code may pass a dummy image through its towers in every step.
    if model.config.is_encoder_decoder or text_config is model.config or model.is_custom_code():
        return None
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and type(module.config) is type(text_config):
            return name
    return None


def _is_tower(module: nn.Module) -> bool:
    """A module that takes tokens stays: Gemma 3n embeds a range of its vocabulary with its projectors."""
    has_weights = next(module.parameters(), None) is not None
    return has_weights and "input_ids" not in inspect.signature(module.forward).parameters


def _put(model: nn.Module, name: str, tower: Tower | None) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, tower)
