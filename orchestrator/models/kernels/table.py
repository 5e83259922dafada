"""The table of all kernels, and putting them into a network."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from orchestrator.models.families.table import FAMILIES
from orchestrator.models.kernel_api.features import CPU, FLASH, GROUPED_MM, LIGER, TRITON, Capabilities, Feature
from orchestrator.models.kernel_api.kernel import Kernel, Setting, uncompiled
from orchestrator.models.kernels import divergence, elementwise, experts, flash, head, liger, lora, tree
from orchestrator.models.network import Network


def _kernels_of_families() -> list[Kernel]:
    """Related families share kernels, which are listed once."""
    kernels = [kernel for family in FAMILIES if family.kernels for kernel in family.kernels()]
    return list(dict.fromkeys(kernels))


KERNELS = (
    Kernel(
        "fused LoRA",
        lora.is_plain_lora,
        lora.fused_lora,
        lora.compare_lora,
        applies=lambda setting: not setting.stage_3 and not setting.compiled,
    ),
    Kernel(
        "Liger's RMSNorm",
        elementwise.is_rms_norm,
        liger.rms_norm,
        partial(elementwise.compare_rms_norm, liger.rms_norm),
        needs=(LIGER, TRITON),
        applies=uncompiled,
        shape_rule=liger.rms_norm_shapes,
    ),
    Kernel(
        "lean RMSNorm",
        elementwise.is_rms_norm,
        elementwise.rms_norm,
        partial(elementwise.compare_rms_norm, elementwise.rms_norm),
        applies=uncompiled,
    ),
    Kernel(
        "Liger's zero-centered RMSNorm",
        elementwise.is_zero_centered_norm,
        liger.zero_centered_norm,
        partial(elementwise.compare_zero_centered_norm, liger.zero_centered_norm),
        needs=(LIGER, TRITON),
        applies=uncompiled,
        shape_rule=liger.rms_norm_shapes,
    ),
    Kernel(
        "lean zero-centered RMSNorm",
        elementwise.is_zero_centered_norm,
        elementwise.zero_centered_norm,
        partial(elementwise.compare_zero_centered_norm, elementwise.zero_centered_norm),
        applies=uncompiled,
    ),
    Kernel(
        "Liger's SwiGLU",
        liger.is_swiglu,
        liger.swiglu,
        liger.compare_swiglu,
        needs=(LIGER, TRITON),
        applies=uncompiled,
        shape_rule=liger.swiglu_shapes,
    ),
    Kernel(
        "Liger's RoPE",
        liger.is_rotary_attention,
        liger.rotary_attention,
        liger.compare_rotary_attention,
        needs=(LIGER, TRITON),
        applies=uncompiled,
        shape_rule=liger.rotary_attention_shapes,
    ),
    Kernel("fused GELU", elementwise.is_tanh_gelu, elementwise.tanh_gelu, elementwise.compare_gelu, applies=uncompiled),
    Kernel(
        "variable-length flash attention",
        flash.has_packed_attention,
        flash.attend_at_once,
        flash.compare_attention,
        needs=(FLASH,),
        applies=lambda setting: setting.packing and not setting.tree_tokens,
        method="attend",
        shape_rule=flash.attention_shapes,
    ),
    Kernel(
        "flash attention over trees",
        tree.has_tree_attention,
        tree.attend_with_flash,
        partial(tree.compare_tree_attention, tree.attend_with_flash),
        needs=(FLASH,),
        applies=lambda setting: setting.tree_tokens > 0,
        method="attend_in_tree",
    ),
    Kernel(
        "fused attention over trees",
        tree.has_tree_attention,
        tree.attend_on_cpu,
        partial(tree.compare_tree_attention, tree.attend_on_cpu),
        needs=(CPU,),
        applies=lambda setting: setting.tree_tokens > 0,
        method="attend_in_tree",
    ),
    Kernel(
        "grouped products for experts",
        experts.is_grouped_products,
        experts.multiply_at_once,
        experts.compare_grouped_products,
        needs=(GROUPED_MM,),
        method="multiply",
        shape_rule=experts.product_shapes,
    ),
    *_kernels_of_families(),
    Kernel(
        "Triton cross-entropy",
        head.is_plain_scorer,
        head.triton_scores,
        partial(head.compare_scores, head.triton_scores),
        needs=(TRITON,),
    ),
    Kernel("fused loss", head.is_plain_scorer, head.fused_scores, partial(head.compare_scores, head.fused_scores)),
    Kernel(
        "fused divergence", divergence.is_plain_divergence, divergence.fused_divergence, divergence.compare_divergence
    ),
)


FEATURES = {feature.name: feature for kernel in KERNELS for feature in kernel.needs}


def features_of(device: torch.device, dtype: torch.dtype) -> list[Feature]:
    capabilities = Capabilities.of(device, dtype)
    return [feature for feature in FEATURES.values() if feature.is_present(capabilities)]


def optional_kernels(network: Network) -> list[Kernel]:
    """Gives the kernels that `plan.kernels: fused` would insist on in this network."""
    modules = list(network.modules())
    return [kernel for kernel in KERNELS if kernel.is_optional and any(map(kernel.suits, modules))]


def candidates(network: Network, setting: Setting, features: Iterable[Feature]) -> list[list[Kernel]]:
    """For each kind of module that this network has, the kernels that could serve it, the preferred one first."""
    modules, at_hand = list(network.modules()), set(features)
    rivals: dict[Callable, list[Kernel]] = {}
    for kernel in KERNELS:
        if at_hand.issuperset(kernel.needs) and kernel.applies(setting) and any(map(kernel.suits, modules)):
            rivals.setdefault(kernel.suits, []).append(kernel)
    return list(rivals.values())


def preferred(network: Network, setting: Setting, features: Iterable[Feature] = ()) -> list[Kernel]:
    """The kernels that a worker uses if they all pass their self-check."""
    return [rivals[0] for rivals in candidates(network, setting, features)]


def install(network: Network, kernels: Iterable[Kernel], tracing: bool = False) -> None:
    """Gives the network these kernels and no others. Only instances change, never a library's classes or globals."""
    modules = list(network.modules())
    for suits, method in {(kernel.suits, kernel.method) for kernel in KERNELS}:
        for module in filter(suits, modules):
            vars(module).pop(method, None)
    for kernel in kernels:
        function = kernel.shape_rule if tracing and kernel.shape_rule else kernel.function
        for module in filter(kernel.suits, modules):
            setattr(module, kernel.method, partial(function, module))
