"""A model whose parameters have shapes but no memory."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from orchestrator.models.families.table import family_of
from orchestrator.models.quantization.formats import published_quantization
from orchestrator.models.towers import is_published_with_towers, remove_towers
from orchestrator.spec.errors import JobError


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool = False, classifier: bool = False
) -> PreTrainedModel:
    """Parameters are on the meta device. Buffers are real, in the dtype that the model gives them."""
    _refuse_unsupported(config)
    kind, does = ("classifier", "transformers has a head for") if classifier else ("language model", "generates text")
    try:
        with warnings.catch_warnings(), _parameters_on_meta(), no_init_weights():
            # A hybrid's code imports flash-linear-attention, which says this wherever there is no GPU.
            warnings.filterwarnings("ignore", "Triton is not supported on current platform")
            auto_class = auto_class_for(config, classifier)
            model = auto_class.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as error:  # some towers are built by another library
        raise JobError(
            f"model.path: cannot build a {kind} from this {config.model_type} config "
            f"({str(error).strip().splitlines()[0]}). Check model.config, or choose a model that {does}."
        ) from None
    if not classifier and model.get_output_embeddings() is None:
        raise JobError(f"model.path: {type(model).__name__} has no output head for text. Choose a model that {does}.")
    model.tie_weights()
    remove_towers(model)
    if replace_modules := family_of(config).replace_modules:
        replace_modules(model)
    return model


def auto_class_for(config: PreTrainedConfig, classifier: bool) -> Any:
    """Returns the auto class of transformers that builds the model as its users load it."""
    if classifier:
        return AutoModelForSequenceClassification
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    if is_published_with_towers(config):
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def config_has_separate_head(config: PreTrainedConfig) -> bool:
    has_separate_head = family_of(config).has_separate_head
    return has_separate_head is not None and has_separate_head(config)


def untie_head(model: PreTrainedModel) -> None:
    if head := model.get_output_embeddings():
        head.weight = nn.Parameter(torch.empty_like(head.weight))


def _refuse_unsupported(config: PreTrainedConfig) -> None:
    published_quantization(config)  # it refuses the formats that cannot be read


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    def to_real(_module: nn.Module, _name: str, buffer: torch.Tensor | None) -> Any:
        return torch.zeros_like(buffer, device="cpu") if buffer is not None and buffer.is_meta else buffer

    with (
        register_module_parameter_registration_hook(to_meta),
        register_module_buffer_registration_hook(to_real),
        _EmptyOnMeta(),
    ):
        yield


class _EmptyOnMeta(TorchFunctionMode):
    """Layers start their weights with `torch.empty`. Allocated even briefly, those would leave a model-sized heap."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))
