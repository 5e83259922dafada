"""Finding the experts and routers of a mixture by the structure of its modules.

transformers keeps most mixtures' experts *fused*: one module holds a 3-D weight for each projection, with a matrix for
each expert. Every pass uses those weights, whichever experts its tokens chose. A few older models have *separate*
experts, which are modules of their own.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from orchestrator.models.adapter_names import name_without_adapter

_ROUTER_NAMES = ("gate", "router")


@dataclass(frozen=True)
class ExpertMatrix:
    """One projection of all the experts of a layer: a parameter of shape [experts, outputs, inputs]."""

    owner_name: str
    """The full name of the experts' module, as it is without an adapter."""
    owner: nn.Module
    attribute: str
    is_transposed: bool
    """Whether the shape is [experts, inputs, outputs] instead."""

    @property
    def name(self) -> str:
        return f"{self.owner_name}.{self.attribute}"

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.owner, self.attribute)


def fused_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules of fused experts that we compute ourselves, by their names without an adapter."""
    modules = model.named_modules()
    return {name_without_adapter(name): module for name, module in modules if is_fused_experts(module)}


def is_fused_experts(module: nn.Module) -> bool:
    """transformers' `use_experts_implementation` marks the classes that share one computation, with these flags."""
    if takes_every_token(module):
        return True
    flags = vars(module)
    return "has_gate" in flags and "is_transposed" in flags


def takes_every_token(experts: nn.Module) -> bool:
    """Llama 4's experts lack that mark: each is given all tokens, scaled by their routing weights, mostly zero."""
    return type(experts).__name__ == "Llama4TextExperts"


def matrices_of(name: str, experts: Any) -> tuple[ExpertMatrix, ExpertMatrix]:
    """Returns the projection into the experts' hidden layer, and the one out of it."""
    first = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    is_transposed = takes_every_token(experts) or experts.is_transposed
    return ExpertMatrix(name, experts, first, is_transposed), ExpertMatrix(name, experts, "down_proj", is_transposed)


def expert_matrices(model: nn.Module) -> list[ExpertMatrix]:
    return [matrix for name, experts in fused_experts(model).items() for matrix in matrices_of(name, experts)]


def block_of(model: nn.Module, experts_name: str) -> nn.Module:
    """Returns the module that holds these experts and their router."""
    return model.get_submodule(experts_name.rpartition(".")[0])


def routers(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that choose among fused experts."""
    blocks = [block_of(model, name) for name in fused_experts(model)]
    children = [child for block in blocks for child in block.named_children()]
    return [child for name, child in children if name in _ROUTER_NAMES]


def router_parts(model: nn.Module) -> set[nn.Module]:
    """Returns the routers and all modules within them."""
    return {part for router in routers(model) for part in router.modules()}


def separate_experts(model: nn.Module) -> list[nn.Module]:
    """Returns each container of experts that are modules of their own, as in Switch Transformers and NLLB-MoE.

    A pass calls only those that its tokens chose, so ranks run different modules and some weights get no gradient.
    """
    return [
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" and isinstance(module, nn.ModuleDict | nn.ModuleList)
    ]
