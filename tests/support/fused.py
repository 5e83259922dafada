"""A stand-in for `mamba-ssm`, to test when it is chosen and what happens if it fails. It tests none of its kernels."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan


def fused_modules(change=lambda outputs: outputs):
    """For `sys.modules`. `change` has its way with the outputs of both scans."""
    names = ["", ".ops", ".ops.triton", ".ops.selective_scan_interface", ".ops.triton.ssd_combined"]
    *_, first, second = modules = [module_from_spec(ModuleSpec(f"mamba_ssm{name}", None)) for name in names]
    first.selective_scan_fn = lambda u, delta, a, b, c: change(mamba_selective_scan(u, delta, a, b, c))
    second.mamba_chunk_scan_combined = lambda x, dt, a, b, c, chunk_size: change(
        mamba2_chunk_scan(x, dt, a, b, c, chunk_size)
    )
    return {module.__name__: module for module in modules}


def train_with_fused(device, assignments):
    """For `on_ranks`. Each outcome comes with the number of fused calls that it made."""
    from tests.support.ranks import train_here

    calls, results = [], []
    sys.modules.update(fused_modules(lambda outputs: calls.append(1) or outputs))
    for assignment in assignments:
        calls.clear()
        results.append((train_here(assignment, device), len(calls)))
    return results
