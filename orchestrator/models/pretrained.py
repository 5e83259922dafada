"""Pretrained weights under the model's own names, read one at a time."""

import copy
import re
from collections.abc import Iterable, Iterator

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from orchestrator.models.families.table import family_of
from orchestrator.models.weight_files import Reader, fetch_weight_files, stored_tensors
from orchestrator.spec.model import ModelSpec


class PretrainedWeights:
    """Applies transformers' rules for stored names: old spellings, a missing prefix, experts stored apart."""

    def __init__(self, spec: ModelSpec, model: PreTrainedModel) -> None:
        self._model = model
        self._plain: dict[str, Reader] = {}
        self._converted: dict[str, WeightConverter] = {}
        self.unused: list[str] = []
        """Stored tensors that the model has no place for."""
        stored = {name: read for path in fetch_weight_files(spec) for name, read in stored_tensors(path).items()}
        self._match(stored)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, read in self._plain.items():
            yield name, read()
        for first_name, converter in self._converted.items():
            for name, value in converter.convert(first_name, model=self._model, config=self._model.config).items():
                yield name, value[0] if isinstance(value, list) else value

    def names(self) -> list[str]:
        return [*self._plain, *self._converted]

    def reader(self, name: str) -> Reader | None:
        return self._plain.get(name)

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            self._plain.pop(name, None)

    def has_separate_head(self) -> bool:
        """Whether the files hold a head of its own, though the config ties it to the embeddings."""
        head = getattr(self._model.get_output_embeddings(), "weight", None)
        names = [name for name, tensor in self._model.state_dict(keep_vars=True).items() if tensor is head]
        readers = [self._plain[name] for name in names if name in self._plain]
        return len(readers) > 1 and not torch.equal(readers[0](), readers[-1]())

    def _match(self, stored: dict[str, Reader]) -> None:
        model, wanted = self._model, self._model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted:
                name, pattern = family_of(model.config).stored_names.get(key, key), None
            if name not in wanted:
                if not self._is_leftover(key):
                    self.unused.append(key)
            elif pattern is None:
                self._plain[name] = stored[key]
            else:
                rule = next(converter for converter in converters if pattern in converter.source_patterns)
                self._converted.setdefault(name, copy.deepcopy(rule)).add_tensor(name, key, pattern, stored[key])

    def _is_leftover(self, key: str) -> bool:
        """Buffers that older releases stored, and that the model now computes."""
        known = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, key) for pattern in (*known, r"(inv_freq|position_ids|attn\.(masked_)?bias)$"))
