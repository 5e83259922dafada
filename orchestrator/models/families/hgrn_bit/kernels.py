"""Our Triton kernels in HGRN-Bit's modules."""

from functools import partial
from typing import Any

import torch
from torch import nn

from orchestrator.models.families.hgrn_bit.bit_layers import BitLinear, GatedScan, RMSNorm
from orchestrator.models.kernel_api.features import TRITON
from orchestrator.models.kernel_api.kernel import Kernel, uncompiled
from orchestrator.models.kernel_api.self_check import Comparison, Probe

Tensor = torch.Tensor


def is_scan(module: nn.Module) -> bool:
    return isinstance(module, GatedScan)


def triton_scan(
    scan: GatedScan, gates: Tensor, inputs: Tensor, state: Tensor | None = None, continues: Tensor | None = None
) -> Tensor:
    from orchestrator.models.families.hgrn_bit.triton_ops.gated_scan import gated_scan

    if state is not None:  # generation goes on from a cache, a token at a time
        return GatedScan.forward(scan, gates, inputs, state, continues)
    return gated_scan(gates, inputs, continues)


def compare_scan(probe: Probe) -> Comparison:
    """The mixer gives its scan fp32 in every precision."""
    gates, inputs = (drawn.float() for drawn in probe.randoms(*[(1, probe.tokens, probe.width)] * 2))
    scan, continues = GatedScan(), probe.packed().continues
    kernel, reference = partial(triton_scan, scan, continues=continues), partial(scan, continues=continues)
    return Comparison(kernel, reference, [(gates + 2).sigmoid(), inputs])


def is_bit_layer(module: nn.Module) -> bool:
    return isinstance(module, BitLinear | RMSNorm)


def triton_bit_layer(layer: Any, inputs: Tensor, quantize: bool = False) -> Any:
    """A BitLinear still calls its norm as a module, so that ZeRO-3 gathers that weight."""
    from orchestrator.models.families.hgrn_bit.triton_ops import bit_linear

    if isinstance(layer, BitLinear):
        return bit_linear.TernaryProduct.apply(*layer.norm(inputs, quantize=True), layer.weight)
    normalize = bit_linear.quantized_norm if quantize else bit_linear.norm
    return normalize(inputs, layer.weight, layer.eps)


def compare_bit_layers(probe: Probe) -> Comparison:
    def build() -> nn.Module:
        return nn.Sequential(BitLinear(probe.width, 2 * probe.width), RMSNorm(2 * probe.width, eps=1e-5))

    layers = probe.filled(build)

    def with_kernels(inputs: Tensor) -> Tensor:
        replaced = list(filter(is_bit_layer, layers.modules()))
        for module in replaced:
            module.forward = partial(triton_bit_layer, module)
        outputs = layers(inputs)
        for module in replaced:
            del module.forward
        return outputs

    return Comparison(with_kernels, layers, probe.randoms((1, probe.tokens, probe.width)), list(layers.parameters()))


KERNELS = (
    Kernel("Triton gated scan", is_scan, triton_scan, compare_scan, needs=(TRITON,)),
    Kernel(
        "Triton BitLinear",
        is_bit_layer,
        triton_bit_layer,
        compare_bit_layers,
        needs=(TRITON,),
        applies=uncompiled,
    ),
)
