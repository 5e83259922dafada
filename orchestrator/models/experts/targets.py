"""Which of the experts' matrices an adapter is to have, and telling the user when it leaves them out."""

import re
from collections.abc import Sequence

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from orchestrator.models.adapter_names import matches
from orchestrator.models.experts.lora import adapted_experts
from orchestrator.models.experts.structure import ExpertMatrix, expert_matrices, separate_experts
from orchestrator.spec.errors import JobError
from orchestrator.spec.model import AdapterSpec

_HALVES = {"gate_up_proj": ("gate_proj", "up_proj")}
"""The names that the parts of a fused matrix have in published files, and in dense models."""
_EXPERTS = re.compile(r"experts|moe")


def is_named_by(matrix: ExpertMatrix, target: str) -> bool:
    """A target names the experts' module, the matrix, or a half of it."""
    return any(matches(name, target) for name in (matrix.owner_name, matrix.name, *_halves_of(matrix)))


def targeted_matrices(matrices: Sequence[ExpertMatrix], targets: Sequence[str] | None) -> list[ExpertMatrix]:
    """Returns those that `adapter.targets` names. Without that key, it is all of them."""
    if targets is None:
        return list(matrices)
    chosen = [matrix for matrix in matrices if any(is_named_by(matrix, target) for target in targets)]
    for matrix in chosen:
        if any(matches(name, target) for name in (matrix.owner_name, matrix.name) for target in targets):
            continue
        for half in _halves_of(matrix):
            if not any(matches(half, target) for target in targets):
                raise JobError(
                    "adapter.targets: gate_proj and up_proj are one matrix in this model's experts, and are adapted "
                    f"together. Add {half.rpartition('.')[2]}, or give longer names that match only other layers."
                )
    return chosen


def why_experts_are_left_out(model: nn.Module, spec: AdapterSpec) -> str | None:
    """Returns a warning if a new adapter has none of the experts, though it is meant for more than attention."""
    if adapted_experts(model) or separate_experts(model):
        return None
    adapted = [name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)]
    if spec.targets and all("attn" in name or "attention" in name for name in adapted):
        return None
    weights = dict(model.named_parameters())
    in_experts = sum(weight.numel() for name, weight in weights.items() if weight.ndim == 3 and _EXPERTS.search(name))
    if not in_experts:
        return None
    share = in_experts / sum(weight.numel() for weight in weights.values())
    short_names = sorted({name.rpartition(".")[2] for name in adapted})
    if not expert_matrices(model):
        remedy = "No adapter can be put on this kind of experts. To train them, remove the adapter."
    elif spec.type != "lora":
        remedy = "Only LoRA can be put on them: set adapter.type to lora."
    else:
        remedy = "To adapt them, add experts to adapter.targets."
    return (
        f"The adapter leaves out this model's experts, which are {share:.0%} of its weights. "
        f"It adapts only {', '.join(short_names)}. {remedy}"
    )


def _halves_of(matrix: ExpertMatrix) -> list[str]:
    return [f"{matrix.owner_name}.{half}" for half in _HALVES.get(matrix.attribute, ())]
