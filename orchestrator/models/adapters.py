"""LoRA, DoRA and IA3 through PEFT, with initial values that are seeded by name."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from peft import IA3Config, LoraConfig, PeftConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.models.adapter_names import NAME
from orchestrator.models.bitsandbytes_import import import_bitsandbytes
from orchestrator.models.families.table import family_of
from orchestrator.models.heads import head_modules, head_parameters, is_classifier
from orchestrator.models.seeded import seeded_by_name
from orchestrator.models.trained_adapter import TrainedAdapter
from orchestrator.spec.errors import JobError, did_you_mean
from orchestrator.spec.model import AdapterSpec

_EXPERTS = re.compile(r"experts|moe")

# IA3 scales the outputs of the first kind of layer and the inputs of the second. Where keys and values come from
# one fused layer, queries are scaled too.
_KEYS_AND_VALUES = ("k", "v", "k_proj", "v_proj", "k_lin", "v_lin", "key", "value")
_SCALED_OUTPUTS = (*_KEYS_AND_VALUES, "c_attn", "qkv_proj", "query_key_value", "wi_1", "i_proj")
_SCALED_INPUTS = re.compile(r".*\.(wo|down_proj|mlp\.c_proj|fc2|fc_out|dense_4h_to_h|lin2|\d+\.output\.dense)")


def add_adapter(model: PreTrainedModel, spec: AdapterSpec, trained: TrainedAdapter | None = None) -> None:
    """Freezes a skeleton, but for a classifier's head, and adds weightless adapter layers to it."""
    config = _peft_config(model, spec.with_defaults(), trained)
    with suppress(ImportError):
        import_bitsandbytes()  # before PEFT does
    with warnings.catch_warnings(), _as_ordinary_model(model):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for each layer, and says so
        inject_adapter_in_model(config, model, NAME, low_cpu_mem_usage=True)
    for weight in head_parameters(model).values():
        weight.requires_grad = True


@contextmanager
def _as_ordinary_model(model: PreTrainedModel) -> Iterator[None]:
    """PEFT refuses, by `model_type`, the layers that transformers' code would bypass. Our modules call them."""
    model_type = model.config.model_type
    if family_of(model.config).bypassed_layers:
        model.config.model_type = ""
    try:
        yield
    finally:
        model.config.model_type = model_type


def why_plain_peft_fails(model: PreTrainedModel) -> str | None:
    """Names the adapted layers that transformers' own code would bypass, if there are any."""
    family = family_of(model.config)
    adapted = {name.rpartition(".")[2] for name in adapted_layers(model)}
    bypassed = sorted(adapted.intersection(family.bypassed_layers))
    if not bypassed:
        return None
    return f"PEFT cannot apply an adapter on {family.name}'s {' or '.join(bypassed)}"


def experts_left_out(model: PreTrainedModel, spec: AdapterSpec) -> float:
    """The share of the weights that are in fused experts, if the adapter is meant for more than attention.

    transformers keeps all experts of a layer in one tensor of shape (experts, outputs, inputs), not in linear layers.
    """
    if spec.targets and all("attn" in name or "attention" in name for name in adapted_layers(model)):
        return 0.0
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    fused = [name for name, weight in model.named_parameters() if weight.dim() == 3 and _EXPERTS.search(name)]
    return sum(sizes[name] for name in fused) / sum(sizes.values())


def adapter_config(model: PreTrainedModel) -> PeftConfig | None:
    return getattr(model, "peft_config", {}).get(NAME)


def adapted_layers(model: PreTrainedModel) -> dict[str, BaseTunerLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def initial_values(
    name: str, layer: BaseTunerLayer, base_weight: torch.Tensor, seed: int
) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Values with which the adapted layer computes what its base layer does."""
    if hasattr(layer, "ia3_l"):
        yield layer.ia3_l[NAME], torch.ones(layer.ia3_l[NAME].shape)
        return
    down, up = layer.lora_A[NAME].weight, layer.lora_B[NAME].weight
    with seeded_by_name(seed, name):
        drawn = nn.init.kaiming_uniform_(torch.empty(down.shape), a=math.sqrt(5))
    yield down, drawn
    yield up, torch.zeros(up.shape)
    if layer.use_dora[NAME]:
        yield layer.lora_magnitude_vector[NAME].weight, base_weight.float().norm(dim=0 if layer.fan_in_fan_out else 1)


def _peft_config(model: PreTrainedModel, spec: AdapterSpec, trained: TrainedAdapter | None) -> PeftConfig:
    if trained:
        trained.require_layers_of(model)
    targets = _targets(model, spec.model_copy(update={"targets": trained.layers}) if trained else spec)
    task_type = (
        "SEQ_CLS" if is_classifier(model) else "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    )
    if spec.type == "ia3":
        feed_forward = list(filter(trained.is_input_scaled if trained else _SCALED_INPUTS.fullmatch, targets))
        return IA3Config(task_type=task_type, target_modules=targets, feedforward_modules=feed_forward)
    return LoraConfig(
        task_type=task_type,
        target_modules=targets,
        r=spec.rank,
        lora_alpha=spec.alpha,
        lora_dropout=spec.dropout,
        use_dora=spec.type == "dora",
    )


def _targets(model: PreTrainedModel, spec: AdapterSpec) -> list[str]:
    """Full names of the layers to adapt."""
    head = {model.get_output_embeddings(), *(it for part in head_modules(model).values() for it in part.modules())}
    linear = [name for name, it in model.named_modules() if isinstance(it, nn.Linear | Conv1D) and it not in head]
    short_names = sorted({name.rpartition(".")[2] for name in linear})
    for target in spec.targets or ():
        if not any(_matches(name, target) for name in linear):
            raise JobError(
                f"adapter.targets: '{target}' matches no linear layer of this model (the output head cannot be "
                f"adapted). {did_you_mean(target, short_names)}"
            )
    usual = _usual_for_ia3(linear) if spec.type == "ia3" else short_names
    if bypassed := family_of(model.config).bypassed_layers:  # left out, so that the adapter loads in plain PEFT
        usual = sorted(set(short_names) - set(bypassed))
    wanted = spec.targets or usual
    if not (names := [name for name in linear if any(_matches(name, target) for target in wanted)]):
        raise JobError(
            f"adapter.targets: this model has no default layers for it. Choose from: {', '.join(short_names)}."
        )
    return names


def _usual_for_ia3(linear: list[str]) -> list[str]:
    """In gated T5, T-Few scales the outputs of `wi_1`, which is to scale the inputs of `wo`."""
    is_gated_t5 = any(_matches(name, "wi_1") for name in linear)
    return [*_SCALED_OUTPUTS, *(() if is_gated_t5 else filter(_SCALED_INPUTS.fullmatch, linear))]


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")
