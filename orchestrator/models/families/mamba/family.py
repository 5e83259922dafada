"""The records of Mamba and Mamba-2."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator.models.families.base import Family, NativeFormat
from orchestrator.models.families.mamba import native

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from orchestrator.models.kernel_api.kernel import Kernel
    from orchestrator.models.packed import Packed


def _derive_sizes(config: "PreTrainedConfig", overrides: Mapping[str, Any]) -> None:
    hidden_size = overrides.get("hidden_size")
    if type(hidden_size) is int:
        config.intermediate_size = config.expand * hidden_size
        config.time_step_rank = math.ceil(hidden_size / 16)


def _replace_mixers(model: "PreTrainedModel") -> None:
    from orchestrator.models.families.mamba.mixers import replace_mixers

    replace_mixers(model)


def _packed_inputs(packed: "Packed") -> dict[str, Any]:
    """transformers' model hands its mixers no argument but the mask, which it never looks at."""
    return {"attention_mask": packed}


def _packed_inputs_of_mamba_2(packed: "Packed") -> dict[str, Any]:
    return {"packed": packed}


def _kernels() -> Sequence["Kernel"]:
    from orchestrator.models.families.mamba.kernels import KERNELS

    return KERNELS


MAMBA = Family(
    "Mamba",
    ("mamba",),
    native_format=NativeFormat(native.is_native, native.translate, native.TOKENIZER_ADVICE),
    derive_sizes=_derive_sizes,
    replace_modules=_replace_mixers,
    stored_names={"backbone.embedding.weight": "backbone.embeddings.weight"},
    no_weight_decay=("A_log",),
    bypassed_layers=("dt_proj", "out_proj"),
    unquantized_layers=("dt_proj",),
    packed_inputs=_packed_inputs,
    kernels=_kernels,
)
MAMBA_2 = replace(MAMBA, model_types=("mamba2",), derive_sizes=None, packed_inputs=_packed_inputs_of_mamba_2)
