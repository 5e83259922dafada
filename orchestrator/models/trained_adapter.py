"""The weights of `adapter.path`, under the model's own names."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from transformers import PreTrainedModel

from orchestrator.models.adapter_names import matches, name_in_peft_file, name_without_adapter
from orchestrator.models.experts.structure import ExpertMatrix, expert_matrices
from orchestrator.models.heads import head_parameters, labels_in
from orchestrator.models.towers import is_in_tower, names_in_published_class
from orchestrator.models.weight_files import Reader, stored_tensors
from orchestrator.spec.errors import JobError
from orchestrator.spec.trained_adapter import CONFIG, PATTERNS, is_t_few_file, stored_json, weight_file

_PREFIX = "base_model.model."
_ADAPTER_WEIGHT = re.compile(rf"{_PREFIX}(.+)\.(lora_[AB]\.weight|lora_magnitude_vector|ia3_l)")
_HEAD = re.compile(r"\b(score|classifier|pre_classifier|classification_head|pooler)\.")


class TrainedAdapter:
    def __init__(self, path: str, model: PreTrainedModel) -> None:
        self._path = path
        stored = stored_tensors(weight_file(path), "adapter.path")
        self._stored = dict(_from_t_few(stored)) if is_t_few_file(path) else stored
        self._stored = {
            name.removesuffix(".weight") if "magnitude" in name else name: it for name, it in self._stored.items()
        }
        self._stored = _under_names_of(model, self._stored, path)
        self.layers = sorted({match[1] for name in self._stored if (match := _ADAPTER_WEIGHT.fullmatch(name))})
        """The full names of those that it adapts."""
        others = [name for name in self._stored if not (_ADAPTER_WEIGHT.fullmatch(name) or _HEAD.search(name))]
        if others or not self.layers:
            holds = f"also holds {others[0]}, which is no adapter's weight" if others else "holds no adapter's weights"
            raise JobError(f"adapter.path: {path} {holds}. Merge it into its model, and name that in model.path.")
        self.has_head = any(_HEAD.search(name) for name in self._stored)
        config = stored_json(path, CONFIG) or {}
        self.made_for: str | None = config.get("base_model_name_or_path")
        self.patterns = {key: config[key] for key in PATTERNS if config.get(key)}
        """PEFT's own ranks and alphas for some matrices. It doubles both where gate and up are one matrix."""
        self._target_parameters: list[str] = config.get("target_parameters") or []

    def is_input_scaled(self, layer: str) -> bool:
        """IA3 scales either the inputs or the outputs of a layer."""
        return self._stored[f"{_PREFIX}{layer}.ia3_l"]().shape[0] == 1

    def targets_in(self, model: PreTrainedModel) -> tuple[list[str], list[ExpertMatrix]]:
        """Returns the linear layers that it adapts, by their full names, and the matrices of fused experts."""
        of_experts = {matrix.name: matrix for matrix in expert_matrices(model)}
        matrices = []
        for name, _ in model.named_parameters():
            if not any(matches(name, target) for target in self._target_parameters):
                continue
            if name not in of_experts:
                raise JobError(
                    f"adapter.path: {self._path} adapts the parameter {name}, which is no matrix of a mixture's "
                    "experts. Merge it into its model in PEFT, and name that in model.path."
                )
            matrices.append(of_experts[name])
        # PEFT nests one wrapper for each adapted matrix around the experts' module.
        wrappers = [name for name in self.layers if any(name_without_adapter(name) == it.owner_name for it in matrices)]
        if len(wrappers) != len(matrices):
            raise self._for_another_model(f"it has weights for {len(wrappers)} of {len(matrices)} matrices of experts")
        layers = [name for name in self.layers if name not in wrappers]
        if missing := sorted(set(layers) - dict(model.named_modules()).keys()):
            raise self._for_another_model(f"it adapts {missing[0]}, which this one lacks")
        return layers, matrices

    def weights_for(self, model: PreTrainedModel) -> dict[str, Reader]:
        """`model` has the adapter's layers. A head is taken along only if it has the same labels."""
        same_labels = list(model.config.id2label.values()) == stored_labels(self._path)
        head, weights = head_parameters(model), {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad or (name in head and not same_labels):
                continue
            if (read := self._stored.get(name_in_peft_file(name))) is None:
                raise self._for_another_model(f"it lacks {name}")
            if (shape := read().shape) != parameter.shape:
                raise self._for_another_model(f"its {name} has shape {list(shape)}, not {list(parameter.shape)}")
            weights[name] = read
        return weights

    def _for_another_model(self, reason: str) -> JobError:
        own = f" ({self.made_for})" if self.made_for else ""
        return JobError(
            f"adapter.path: {self._path} was made for another model: {reason}. Set model.path to its own{own}."
        )


def stored_labels(path: str) -> list[str] | None:
    return labels_in(stored_json(path, "config.json") or {})


def _under_names_of(model: PreTrainedModel, stored: dict[str, Reader], path: str) -> dict[str, Reader]:
    """An adapter for a multimodal model may have been made on the class that holds its language model alone."""
    names = [name.removeprefix(_PREFIX) for name in stored if name.startswith(_PREFIX)]
    for name in names:
        if is_in_tower(model, name):
            raise JobError(
                f"adapter.path: {path} also adapts a tower ({name}), and jobs on text do not load the towers. "
                "Merge it into its model in PEFT, and name that in model.path."
            )
    renamed = {_PREFIX + name: _PREFIX + own for name, own in names_in_published_class(model, names).items()}
    return {renamed.get(name, name): read for name, read in stored.items()}


def _from_t_few(stored: dict[str, Reader]) -> Iterator[tuple[str, Reader]]:
    for name, read in stored.items():
        layer, found, _ = name.removeprefix("model.").partition(".multi_lora_b")
        yield (f"{_PREFIX}{layer}.ia3_l", partial(_column, read)) if found else (name, read)


def _column(read: Reader) -> torch.Tensor:
    return read().reshape(-1, 1)
