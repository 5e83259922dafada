"""DeepSpeed's own AdamW for offloaded state. It is used where it was built at installation: no run compiles it."""

from collections.abc import Callable
from functools import partial

import deepspeed.git_version_info
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from orchestrator.models.kernels.self_check import Probe
from orchestrator.spec.errors import first_words

NAME = "DeepSpeed's CPUAdam"


def is_installed() -> bool:
    return bool(deepspeed.git_version_info.installed_ops.get("cpu_adam"))


def fault_of_cpu_adam() -> str | None:
    try:
        found, expected = (
            _change(partial(kind, lr=0.1, weight_decay=0.1)) for kind in (DeepSpeedCPUAdam, torch.optim.AdamW)
        )
    except Exception as failure:  # a build for another torch fails in any way
        return f"is broken ({first_words(failure)})"
    return None if torch.allclose(found, expected, rtol=1e-4, atol=1e-6) else "gives wrong results in a self-check"


def _change(optimizer_of: Callable[[list[torch.Tensor]], torch.optim.Optimizer]) -> torch.Tensor:
    start, *gradients = Probe(torch.device("cpu"), torch.float32).randoms(*[(1003,)] * 4)
    optimizer = optimizer_of([weight := start.clone().requires_grad_()])
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach() - start
