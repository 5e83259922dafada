"""flash-linear-attention's real kernels, under Triton's interpreter, with the arguments that we give them."""

import contextlib
import functools
import sys

import pytest
import torch

from orchestrator.models.kernel_api.features import FLA
from orchestrator.models.kernel_api.self_check import Probe
from orchestrator.models.kernels.table import KERNELS
from tests.support.interpreter import interpreted, let_kernels_take_floats, peak_bytes

FLAS = {kernel.name: kernel for kernel in KERNELS if FLA in kernel.needs}
CPU = torch.device("cpu")


class Counter(int):
    """A loop's variable is a tensor when compiled, and Python's integer under the interpreter."""

    def to(self, _dtype):
        return self


def counting(*bounds):
    return [Counter(number) for number in range(*bounds)]


def let_the_interpreter_run_fla():
    """The library would switch to the tensors' GPU, and time each kernel's configurations there."""
    import fla.ops.gated_delta_rule
    import fla.ops.simple_gla
    import fla.utils.decorators
    from triton.runtime.autotuner import Autotuner

    let_kernels_take_floats()
    for name, module in sys.modules.items():
        if name.startswith("fla.ops."):
            module.range = counting
    fla.utils.decorators.custom_device_ctx = lambda _index: contextlib.nullcontext()
    Autotuner._bench = lambda *_arguments, **_options: [1.0, 1.0, 1.0]


@pytest.mark.parametrize("name", FLAS)
@interpreted
def test_each_passes_its_self_check_on_a_packed_row(name):
    let_the_interpreter_run_fla()
    assert FLAS[name].compare(Probe(CPU, torch.float32, tokens=111)).error() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAS)
@interpreted
def test_its_shape_rule_takes_the_memory_that_it_does(name):
    let_the_interpreter_run_fla()
    kernel = FLAS[name]
    comparison = kernel.compare(Probe(CPU, torch.float32, tokens=111))
    leaves = [operand.requires_grad_() for operand in comparison.operands]
    real = comparison.kernel
    gradient = real(*leaves).detach()
    peaks = []
    for function in (real, functools.partial(kernel.shape_rule, *real.args, **real.keywords)):
        peaks.append(peak_bytes(lambda: torch.autograd.grad(function(*leaves), leaves, gradient)))  # noqa: B023
    assert peaks[1] == pytest.approx(peaks[0], rel=0.05), peaks
