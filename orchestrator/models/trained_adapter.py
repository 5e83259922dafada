"""The weights of `adapter.path`, under the model's own names."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from transformers import PreTrainedModel

from orchestrator.models.adapter_names import (
    TOKEN_ROWS,
    TOKEN_ROWS_IN_PEFT,
    is_adapter_weight,
    matches,
    name_in_peft_file,
    name_without_adapter,
)
from orchestrator.models.experts.structure import ExpertMatrix, expert_matrices
from orchestrator.models.heads import head_parameters, is_same_head, labels_in, scaled_weights
from orchestrator.models.towers import is_in_tower, names_in_published_class
from orchestrator.models.weight_files import Reader, stored_tensors
from orchestrator.spec.errors import JobError
from orchestrator.spec.trained_adapter import CONFIG, PATTERNS, is_t_few_file, stored_json, weight_file

_PREFIX = "base_model.model."
_ADAPTER_WEIGHT = re.compile(rf"{_PREFIX}(.+)\.(lora_[AB]\.weight|lora_magnitude_vector|ia3_l)")
_TOKEN_ROWS = re.compile(rf"{_PREFIX}(.+)\.{TOKEN_ROWS_IN_PEFT}")
_HEAD = re.compile(r"\b(score|classifier|pre_classifier|classification_head|pooler)\.")


class TrainedAdapter:
    def __init__(self, path: str, model: PreTrainedModel) -> None:
        self._path = path
        stored = stored_tensors(weight_file(path), "adapter.path")
        if is_t_few_file(path):
            stored = dict(_from_t_few(stored))
        stored = {name.replace("magnitude_vector.weight", "magnitude_vector"): read for name, read in stored.items()}
        self._stored = _under_names_of(model, stored, path)
        config = stored_json(path, CONFIG) or {}
        self.layers = sorted({match[1] for name in self._stored if (match := _ADAPTER_WEIGHT.fullmatch(name))})
        """The full names of those that it adapts."""
        self.token_ids = self._trained_tokens(config.get("trainable_token_indices"))
        """For each table of which it has trained some rows, the tokens of those."""
        others = [name for name in self._stored if not (_ADAPTER_WEIGHT.fullmatch(name) or _HEAD.search(name))]
        others = [name for name in others if not _TOKEN_ROWS.fullmatch(name)]
        self.whole_modules = _whole_modules(model, others, config.get("modules_to_save") or [])
        """The full names of those that it holds in full, besides a classifier's head."""
        others = [name for name in others if not any(_is_in(name, module) for module in self.whole_modules)]
        if others or not self.layers:
            holds = f"also holds {others[0]}, which is no adapter's weight" if others else "holds no adapter's weights"
            raise JobError(f"adapter.path: {path} {holds}. Merge it into its model, and name that in model.path.")
        self.has_head = any(_HEAD.search(name) for name in self._stored)
        self.made_for: str | None = config.get("base_model_name_or_path")
        self.patterns = {key: config[key] for key in PATTERNS if config.get(key)}
        """PEFT's own ranks and alphas for some matrices. It doubles both where gate and up are one matrix."""
        self._target_parameters: list[str] = config.get("target_parameters") or []

    def _trained_tokens(self, indices: object) -> dict[str, list[int]]:
        """PEFT's config has one list for the embeddings, or a list for the end of each table's name."""
        token_ids = {}
        for table in [match[1] for name in self._stored if (match := _TOKEN_ROWS.fullmatch(name))]:
            ids = indices
            if isinstance(indices, dict):
                ids = next((own for ending, own in indices.items() if table.endswith(ending)), None)
            if not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
                raise JobError(
                    f"adapter.path: the {CONFIG} of {self._path} lacks the tokens of {table}. Save it again."
                )
            token_ids[table] = ids
        return token_ids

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
        owners = {matrix.owner_name for matrix in matrices}
        # PEFT nests one wrapper for each adapted matrix around the experts' module.
        wrappers = [name for name in self.layers if name_without_adapter(name) in owners]
        if len(wrappers) != len(matrices):
            raise self._for_another_model(f"it has weights for {len(wrappers)} of {len(matrices)} matrices of experts")
        layers = [name for name in self.layers if name not in wrappers]
        if missing := sorted(set(layers) - dict(model.named_modules()).keys()):
            raise self._for_another_model(f"it adapts {missing[0]}, which this one lacks")
        return layers, matrices

    def weights_for(self, model: PreTrainedModel) -> dict[str, Reader]:
        """`model` has the adapter's layers. A head is taken along only if it has the same labels."""
        same_labels = is_same_head(stored_labels(self._path), list(model.config.id2label.values()))
        head, scales = head_parameters(model), scaled_weights(model)
        self._require_tokens_and_ties(model)
        weights = {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad or (name in head and not same_labels):
                continue
            read = self._stored.get(name_in_peft_file(name))
            if read is None:
                is_added_by_the_job = name.endswith(TOKEN_ROWS) or not (is_adapter_weight(name) or name in head)
                if is_added_by_the_job and not any(_is_in(_PREFIX + name, module) for module in self.whole_modules):
                    continue
                raise self._for_another_model(f"it lacks {name}")
            if (shape := read().shape) != parameter.shape:
                raise self._for_another_model(f"its {name} has shape {list(shape)}, not {list(parameter.shape)}")
            weights[name] = partial(_divided, read, scales[name]) if name in scales else read
        return weights

    def _require_tokens_and_ties(self, model: PreTrainedModel) -> None:
        embeddings = model.get_input_embeddings().weight
        names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is embeddings]
        tables = [self._stored[_PREFIX + name]() for name in names if _PREFIX + name in self._stored]
        rows = max([0, *map(len, tables), *(max(ids) + 1 for ids in self.token_ids.values())])
        if rows > len(embeddings):
            raise JobError(
                f"adapter.path: {self._path} has rows for {rows:,} tokens, and the model for {len(embeddings):,}. "
                f"Name its tokenizer in model.tokenizer, and set model.config.vocab_size to {rows}."
            )
        if tables and (len(tables) < len(names) or not all(torch.equal(tables[0], table) for table in tables)):
            raise JobError(
                f"adapter.path: {self._path} has trained the embeddings and the head apart, and this model ties them. "
                "Merge it into its model in PEFT, and name that in model.path."
            )

    def _for_another_model(self, reason: str) -> JobError:
        own = f" ({self.made_for})" if self.made_for else ""
        return JobError(
            f"adapter.path: {self._path} was made for another model: {reason}. Set model.path to its own{own}."
        )


def _divided(read: Reader, scale: float) -> torch.Tensor:
    return read().float() / scale


def stored_labels(path: str) -> list[str] | None:
    return labels_in(stored_json(path, "config.json") or {})


def _whole_modules(model: PreTrainedModel, weights: list[str], endings: list[str]) -> list[str]:
    """PEFT's `modules_to_save` names modules by the ends of their names."""
    named = [name for name, _ in model.named_modules() if any(name.endswith(ending) for ending in endings)]
    return [module for module in named if any(_is_in(weight, module) for weight in weights)]


def _is_in(stored_name: str, module: str) -> bool:
    return stored_name.startswith(f"{_PREFIX}{module}.")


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
