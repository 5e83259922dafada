"""Mixtures whose experts are separate modules, as in Switch Transformers and NLLB-MoE.

A pass calls only the experts that its tokens chose, so ranks run different modules and some weights get no gradient.
Fused experts, as in Mixtral, are one tensor that every pass uses.
"""

from torch import nn


def separate_experts(model: nn.Module) -> list[nn.Module]:
    """Returns each container of such experts."""
    return [
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" and isinstance(module, nn.ModuleDict | nn.ModuleList)
    ]
