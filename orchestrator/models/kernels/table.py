"""Every kernel: what it replaces, where it applies, its self-check, and what the planner traces for it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from orchestrator.models.kernels import elementwise, flash, head, hgrn_bit, liger, lora, mamba
from orchestrator.models.kernels.features import FLASH, LIGER, MAMBA_SSM, TRITON, Feature
from orchestrator.models.kernels.self_check import TOLERANCE, Comparison, Probe
from orchestrator.models.network import Network
from orchestrator.models.packing import has_attention_dropout, has_own_attention
from orchestrator.spec.errors import first_words
from orchestrator.spec.plan import Plan


class Setting(NamedTuple):
    """What of a plan changes the code that runs: which kernels apply, and so what the planner traces."""

    stage_3: bool = False
    packing: bool = False
    compiled: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "Setting":
        return cls(plan.zero == 3, plan.packing, plan.compile)


def _anywhere(_setting: Setting) -> bool:
    return True


def _uncompiled(setting: Setting) -> bool:
    """The compiler fuses by itself, and would take each layer with a replaced module for another."""
    return not setting.compiled


@dataclass(frozen=True)
class Kernel:
    name: str
    suits: Callable[[Any], bool]
    """Says whether it can serve a module. Of kernels with the same `suits`, the first that works is used."""
    function: Callable[..., Any]
    """Takes the place of the module's `method`, and gets the module first."""
    compare: Callable[[Probe], Comparison]
    needs: tuple[Feature, ...] = ()
    applies: Callable[[Setting], bool] = _anywhere
    method: str = "forward"
    shape_rule: Callable[..., Any] | None = None
    """Is traced in place of `function`. PyTorch code and our own Triton kernels need none."""

    def fault(self, probe: Probe) -> str | None:
        """The self-check. Gives what is wrong, or None if its outputs and gradients are the reference's."""
        try:
            error = self.compare(probe).error()
        except Exception as failure:  # a build for another torch or CUDA fails in any way
            return f"is broken ({first_words(failure)})"
        return None if error <= TOLERANCE[probe.dtype] else f"gives wrong results (off by {error:.0%} in a self-check)"


def _has_packed_attention(module: nn.Module) -> bool:
    if not isinstance(module, Network):
        return False
    return has_own_attention(module.model) and not has_attention_dropout(module.model.config)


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
        applies=_uncompiled,
        shape_rule=liger.rms_norm_shapes,
    ),
    Kernel(
        "lean RMSNorm",
        elementwise.is_rms_norm,
        elementwise.rms_norm,
        partial(elementwise.compare_rms_norm, elementwise.rms_norm),
        applies=_uncompiled,
    ),
    Kernel(
        "Liger's SwiGLU",
        liger.is_swiglu,
        liger.swiglu,
        liger.compare_swiglu,
        needs=(LIGER, TRITON),
        applies=_uncompiled,
        shape_rule=liger.swiglu_shapes,
    ),
    Kernel(
        "Liger's RoPE",
        liger.is_rotary_attention,
        liger.rotary_attention,
        liger.compare_rotary_attention,
        needs=(LIGER, TRITON),
        applies=_uncompiled,
        shape_rule=liger.rotary_attention_shapes,
    ),
    Kernel(
        "fused GELU", elementwise.is_tanh_gelu, elementwise.tanh_gelu, elementwise.compare_gelu, applies=_uncompiled
    ),
    Kernel(
        "variable-length flash attention",
        _has_packed_attention,
        flash.attend_at_once,
        flash.compare_attention,
        needs=(FLASH,),
        applies=lambda setting: setting.packing,
        method="attend",
        shape_rule=flash.attention_shapes,
    ),
    Kernel(
        "mamba-ssm's scan",
        mamba.is_mamba_mixer,
        mamba.ssm_scan,
        partial(mamba.compare_scan, mamba.ssm_scan),
        needs=(MAMBA_SSM,),
        applies=lambda setting: not setting.packing,  # it cannot start anew within a row
        method="scan",
        shape_rule=mamba.ssm_scan_shapes,
    ),
    Kernel(
        "Triton selective scan",
        mamba.is_mamba_mixer,
        mamba.triton_scan,
        partial(mamba.compare_scan, mamba.triton_scan, packed=True),
        needs=(TRITON,),
        method="scan",
    ),
    Kernel(
        "mamba-ssm's Mamba-2 scan",
        mamba.is_mamba2_mixer,
        mamba.ssm_dual_scan,
        mamba.compare_dual_scan,
        needs=(MAMBA_SSM,),
        method="scan",
        shape_rule=mamba.ssm_dual_scan_shapes,
    ),
    Kernel("Triton gated scan", hgrn_bit.is_scan, hgrn_bit.triton_scan, hgrn_bit.compare_scan, needs=(TRITON,)),
    Kernel(
        "Triton BitLinear",
        hgrn_bit.is_bit_layer,
        hgrn_bit.triton_bit_layer,
        hgrn_bit.compare_bit_layers,
        needs=(TRITON,),
        applies=_uncompiled,
    ),
    Kernel(
        "Triton cross-entropy",
        head.is_plain_scorer,
        head.triton_scores,
        partial(head.compare_scores, head.triton_scores),
        needs=(TRITON,),
    ),
    Kernel("fused loss", head.is_plain_scorer, head.fused_scores, partial(head.compare_scores, head.fused_scores)),
)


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
