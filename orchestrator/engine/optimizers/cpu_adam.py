"""DeepSpeed's own AdamW for offloaded state. It is used where it was built at installation: no run compiles it."""

from collections.abc import Callable, Mapping

import deepspeed.git_version_info
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from orchestrator.engine.optimizers.base import OffloadKernel, weight_decay_groups
from orchestrator.models.kernel_api.self_check import Probe
from orchestrator.spec.errors import first_words
from orchestrator.spec.train import TrainSpec

_CHECKED_SHAPE = (1003,)  # it leaves a remainder for every width of vector instructions


def is_installed() -> bool:
    return bool(deepspeed.git_version_info.installed_ops.get("cpu_adam"))


def fault_of_cpu_adam() -> str | None:
    """Compares a few of its updates with those of torch's AdamW."""
    try:
        found = _change_by(DeepSpeedCPUAdam)
    except Exception as failure:  # a build for another torch fails in any way
        return f"is broken ({first_words(failure)})"
    if not torch.allclose(found, _change_by(torch.optim.AdamW), rtol=1e-4, atol=1e-6):
        return "gives wrong results in a self-check"
    return None


def _change_by(optimizer_class: Callable[..., torch.optim.Optimizer]) -> torch.Tensor:
    start, *gradients = Probe(torch.device("cpu"), torch.float32).randoms(*[_CHECKED_SHAPE] * 4)
    weight = start.clone().requires_grad_()
    optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.1)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return weight.detach() - start


def _build(tensors: Mapping[str, torch.Tensor], train: TrainSpec) -> list[torch.optim.Optimizer]:
    return [DeepSpeedCPUAdam(weight_decay_groups(tensors, train.weight_decay), **train.optimizer.settings)]


KERNEL = OffloadKernel("DeepSpeed's CPUAdam", _build, fault_of_cpu_adam)
