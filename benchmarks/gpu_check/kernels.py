"""Every kernel of the table against its reference: its error in each precision, and its speed at a real size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.case import SMALL, device
from orchestrator.models.kernel_api.kernel import Kernel
from orchestrator.models.kernel_api.self_check import TOLERANCE, Probe
from orchestrator.models.kernels.table import KERNELS, features_of
from orchestrator.spec.errors import first_words

_USUAL_SIZE = (8192, 4096)  # tokens, and the model's width
_SIZES = {
    "Triton selective scan": (16384, 2560),
    "mamba-ssm's scan": (16384, 2560),
    "Triton gated scan": (8192, 1024),
    "Triton BitLinear": (8192, 1024),
}
_SMALL_SIZE = (9, 8)


def check(_name: str, _folder: Path) -> Iterator[dict[str, Any]]:
    has_bf16 = device().type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    dtypes = [torch.bfloat16, torch.float16, torch.float32] if has_bf16 else [torch.float16, torch.float32]
    results: dict[str, dict[str, Any]] = {}
    for kernel in KERNELS:
        try:
            results[kernel.name] = _measure(kernel, dtypes)
        except Exception as error:  # the other kernels are still worth trying
            results[kernel.name] = {"status": "failed", "error": first_words(error)}
        failed = [name for name, result in results.items() if result["status"] == "failed"]
        passed = sum(result["status"] == "passed" for result in results.values())
        summary = f"{passed} of {len(KERNELS)} equal their reference; failed: {', '.join(failed) or 'none'}."
        yield {"status": "failed" if failed else "passed", "summary": summary, "kernels": results}


def _measure(kernel: Kernel, dtypes: list[torch.dtype]) -> dict[str, Any]:
    usable = [dtype for dtype in dtypes if set(kernel.needs) <= set(features_of(device(), dtype))]
    if not usable:
        lacking = next(need for need in kernel.needs if need not in features_of(device(), dtypes[0]))
        return {"status": "skipped", "reason": lacking.lack}
    odd_size = _SMALL_SIZE if SMALL else ()
    errors = {dtype: kernel.compare(Probe(device(), dtype, *odd_size)).error() for dtype in usable}
    tokens, width = _SMALL_SIZE if SMALL else _SIZES.get(kernel.name, _USUAL_SIZE)
    large = kernel.compare(Probe(device(), usable[0], tokens, width))
    large_error = large.error()
    seconds, reference_seconds = large.seconds(large.kernel), large.seconds(large.reference)
    is_right = large_error <= TOLERANCE[usable[0]] and all(errors[dtype] <= TOLERANCE[dtype] for dtype in usable)
    return {
        "status": "passed" if is_right else "failed",
        "errors": {str(dtype): error for dtype, error in errors.items()},
        "large": {"tokens": tokens, "width": width, "dtype": str(usable[0]), "error": large_error},
        "seconds": seconds,
        "times_as_fast_as_reference": reference_seconds / seconds,
    }
