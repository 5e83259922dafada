"""LoRA, DoRA and IA3 through PEFT, with initial values that are seeded by name."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from peft import IA3Config, LoraConfig, PeftConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.models.adapter_names import NAME, matches
from orchestrator.models.also_trained import is_inside, train_new_tokens, train_whole, whole_modules
from orchestrator.models.bitsandbytes_import import import_bitsandbytes
from orchestrator.models.experts.structure import ExpertMatrix, expert_matrices, router_parts
from orchestrator.models.experts.targets import is_named_by, targeted_matrices
from orchestrator.models.families.table import family_of
from orchestrator.models.heads import head_modules, head_parameters, is_classifier
from orchestrator.models.seeded import seeded_by_name
from orchestrator.models.self_check import uncalled_layers
from orchestrator.models.token_rows import tables_with_rows
from orchestrator.models.towers import removed_towers
from orchestrator.models.trained_adapter import TrainedAdapter
from orchestrator.spec.errors import JobError, did_you_mean
from orchestrator.spec.model import AdapterSpec

# IA3 scales the outputs of the first kind of layer and the inputs of the second. Where keys and values come from
# one fused layer, queries are scaled too.
_KEYS_AND_VALUES = ("k", "v", "k_proj", "v_proj", "k_lin", "v_lin", "key", "value")
_SCALED_OUTPUTS = (*_KEYS_AND_VALUES, "c_attn", "qkv_proj", "query_key_value", "wi_1", "i_proj")
_SCALED_INPUTS = re.compile(r".*\.(wo|down_proj|mlp\.c_proj|fc2|fc_out|dense_4h_to_h|lin2|\d+\.output\.dense)")


def add_adapter(
    model: PreTrainedModel,
    spec: AdapterSpec,
    trained: TrainedAdapter | None = None,
    skip_experts: bool = False,
    new_tokens: Sequence[int] = (),
) -> None:
    """Adds weightless adapter layers to a skeleton, and freezes all that does not train beside them."""
    spec = spec.with_defaults()
    whole = whole_modules(model, [*(spec.also_train or ()), *(trained.whole_modules if trained else ())])
    if trained:
        layers, matrices = trained.targets_in(model)
        spec = spec.model_copy(update={"targets": layers})
        layers = _linear_targets(model, spec) if layers else []
    else:
        layers, matrices = _targets(model, spec, skip_experts)
        layers = _without_uncalled_layers(model, layers, spec.targets)
    layers = _without_whole_modules(layers, whole, are_chosen=spec.targets is not None, has_others=bool(matrices))
    config = _peft_config(model, spec, layers, matrices, trained)
    with suppress(ImportError):
        import_bitsandbytes()  # before PEFT does
    with warnings.catch_warnings(), _as_ordinary_model(model):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for each layer, and says so
        inject_adapter_in_model(config, model, NAME, low_cpu_mem_usage=True)
    if expert_matrices(model) or removed_towers(model) or whole:
        # PEFT has shortened the names. On loading, it would take a bare `up_proj` for the experts', at twice the rank,
        # and a bare `q_proj` for the towers' too.
        config.target_modules = set(layers)
    if matrices and spec.dropout:
        _add_dropout(model, spec.dropout)
    for weight in head_parameters(model).values():
        weight.requires_grad = True
    train_whole(model, config, whole)
    train_new_tokens(model, config, list(new_tokens), trained)


def _without_uncalled_layers(model: PreTrainedModel, layers: list[str], targets: list[str] | None) -> list[str]:
    """An adapter has no effect on a layer that the model never calls, or whose weight it multiplies by directly."""
    is_uncalled = uncalled_layers(model)
    called = [name for name in layers if not is_uncalled(name)]
    for target in targets or ():
        if any(matches(name, target) for name in layers) and not any(matches(name, target) for name in called):
            others = sorted({name.rpartition(".")[2] for name in _linear_layers(model) if not is_uncalled(name)})
            raise JobError(
                f"adapter.targets: this model never calls its layers '{target}' on text, so an adapter on them would "
                f"have no effect. Choose from: {', '.join(others)}."
            )
    return called


def _without_whole_modules(layers: list[str], whole: list[str], are_chosen: bool, has_others: bool) -> list[str]:
    """Takes what trains in full out of the default targets. Targets that the user chose are never dropped."""
    both = [name for name in layers if is_inside(name, whole)]
    rest = [name for name in layers if name not in both]
    if both and (are_chosen or not (rest or has_others)):
        raise JobError(f"adapter.also_train: {both[0]} is adapted, and cannot train in full too. Name other modules.")
    return rest


def _add_dropout(model: nn.Module, rate: float) -> None:
    """PEFT refuses a config with both dropout and adapted experts, as its own forward pass could not apply it."""
    for layer in list(model.modules()):
        if isinstance(layer, LoraLayer):
            layer.lora_dropout[NAME] = nn.Dropout(rate)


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
    """Says why the adapter would not compute in plain PEFT what it does here, if it would not."""
    family = family_of(model.config)
    head = model.get_output_embeddings()
    is_untied = head is not None and head.weight is not model.get_input_embeddings().weight
    if is_untied and getattr(model.config, "tie_word_embeddings", False) and tables_with_rows(model):
        return "PEFT would tie the new tokens' rows of the head to the embeddings', as the config wrongly says"
    adapted = {name.rpartition(".")[2] for name in adapted_layers(model)}
    bypassed = sorted(adapted.intersection(family.bypassed_layers))
    if not bypassed:
        return None
    return f"PEFT cannot apply an adapter on {family.name}'s {' or '.join(bypassed)}"


def adapter_config(model: PreTrainedModel) -> PeftConfig | None:
    return getattr(model, "peft_config", {}).get(NAME)


def adapted_layers(model: PreTrainedModel) -> dict[str, BaseTunerLayer]:
    """Returns the adapted linear layers, and so no fused experts."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BaseTunerLayer) and not isinstance(module, ParamWrapper)
    }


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


def _peft_config(
    model: PreTrainedModel,
    spec: AdapterSpec,
    layers: list[str],
    matrices: list[ExpertMatrix],
    trained: TrainedAdapter | None,
) -> PeftConfig:
    task_type = "CAUSAL_LM"
    if is_classifier(model):
        task_type = "SEQ_CLS"
    elif model.config.is_encoder_decoder:
        task_type = "SEQ_2_SEQ_LM"
    if spec.type == "ia3":
        feed_forward = list(filter(trained.is_input_scaled if trained else _SCALED_INPUTS.fullmatch, layers))
        return IA3Config(task_type=task_type, target_modules=layers, feedforward_modules=feed_forward)
    return LoraConfig(
        task_type=task_type,
        target_modules=layers,
        target_parameters=[matrix.name for matrix in matrices] or None,
        r=spec.rank,
        lora_alpha=spec.alpha,
        lora_dropout=0.0 if matrices else spec.dropout,
        use_rslora=bool(spec.rslora),
        use_dora=spec.type == "dora",
        **(trained.patterns if trained else {}),
    )


def _targets(model: PreTrainedModel, spec: AdapterSpec, skip_experts: bool) -> tuple[list[str], list[ExpertMatrix]]:
    """Returns the full names of the linear layers that a new adapter is for, and the matrices of fused experts."""
    of_experts = expert_matrices(model)
    can_adapt_experts = spec.type == "lora" and not skip_experts
    matrices = targeted_matrices(of_experts, spec.targets) if can_adapt_experts else []
    if spec.targets is None:
        routers = set() if skip_experts else router_parts(model)
        return [name for name in _linear_targets(model, spec) if model.get_submodule(name) not in routers], matrices
    linear = _linear_layers(model)
    linear_targets = []
    for target in spec.targets:
        names_experts = any(is_named_by(matrix, target) for matrix in of_experts)
        if not names_experts or any(matches(name, target) for name in linear):
            linear_targets.append(target)
        elif skip_experts:
            raise JobError(
                f"adapter.targets: '{target}' names experts, which model.skip_experts leaves out. Remove one."
            )
        elif not can_adapt_experts:
            raise JobError(
                f"adapter.targets: only LoRA can be put on the experts ('{target}'). Set adapter.type to lora."
            )
    if not linear_targets:
        return [], matrices
    return _linear_targets(model, spec.model_copy(update={"targets": linear_targets})), matrices


def _linear_layers(model: PreTrainedModel) -> list[str]:
    """Returns the full names of those that can be adapted."""
    left_out = {model.get_output_embeddings()}
    for head in head_modules(model).values():
        left_out.update(head.modules())
    # A router that is a subclass of `nn.Linear` returns its choices, to which no update can be added.
    left_out.update(part for part in router_parts(model) if type(part) is not nn.Linear)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in left_out
    ]


def _linear_targets(model: PreTrainedModel, spec: AdapterSpec) -> list[str]:
    """Returns the full names of the linear layers that `spec.targets` names, or without that key the usual ones."""
    linear = _linear_layers(model)
    short_names = sorted({name.rpartition(".")[2] for name in linear})
    for target in spec.targets or ():
        if not any(matches(name, target) for name in linear):
            known = [*short_names, "experts"] if expert_matrices(model) else short_names
            raise JobError(
                f"adapter.targets: '{target}' matches no linear layer of this model (embeddings and the output "
                f"head go into adapter.also_train). {did_you_mean(target, known)}"
            )
    usual = _usual_for_ia3(linear) if spec.type == "ia3" else short_names
    bypassed = family_of(model.config).bypassed_layers  # left out, so that the adapter loads in plain PEFT
    if bypassed:
        has_usual = any(matches(name, target) for name in linear for target in usual)  # Mamba has none for IA3
        usual = sorted(set(usual if has_usual else short_names) - set(bypassed))
    wanted = spec.targets or usual
    names = [name for name in linear if any(matches(name, target) for target in wanted)]
    if not names:
        raise JobError(
            f"adapter.targets: this model has no default layers for it. Choose from: {', '.join(short_names)}."
        )
    return names


def _usual_for_ia3(linear: list[str]) -> list[str]:
    """In gated T5, T-Few scales the outputs of `wi_1`, which is to scale the inputs of `wo`."""
    is_gated_t5 = any(matches(name, "wi_1") for name in linear)
    return [*_SCALED_OUTPUTS, *(() if is_gated_t5 else filter(_SCALED_INPUTS.fullmatch, linear))]
