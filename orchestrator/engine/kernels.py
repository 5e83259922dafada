"""Settling `plan.kernels` and `plan.packing` on a worker. All ranks use a kernel, or none does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from orchestrator.engine.ranks import Ranks
from orchestrator.models.kernel_api.features import Feature
from orchestrator.models.kernel_api.kernel import Kernel, Setting
from orchestrator.models.kernel_api.self_check import Probe
from orchestrator.models.kernels.table import candidates, features_of, install, optional_kernels
from orchestrator.models.network import Network
from orchestrator.models.self_check import can_skip_unread, prepare_for_packing
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.kernels import INSTALL_FUSED
from orchestrator.spec.plan import Plan

_RACED_TOKENS = 2048


@dataclass(frozen=True)
class KernelChoice:
    plan: Plan
    ranks: Ranks
    dtype: torch.dtype
    emit: Listener

    def equip(self, network: Network) -> list[str]:
        """Installs the best kernels that work, and gives their names."""
        for each in network.with_teacher():
            prepare_for_packing(each.model)
            each.skips_unread = self.plan.kernels != "reference" and can_skip_unread(each.model)
        if self.plan.kernels == "reference":
            return []
        chosen = []
        for rivals in candidates(network, Setting.of(self.plan), self._common_features()):
            if kernel := self._best_of(rivals, network):
                chosen.append(kernel)
        if self.plan.kernels == "fused" and not any(kernel.is_optional for kernel in chosen):
            packages = {kernel.needs[0].name for kernel in optional_kernels(network)}
            raise _not_fused(f"{' or '.join(packages) or 'their package'} is not installed")
        install(network, chosen)
        return [kernel.name for kernel in chosen]

    def passes(self, name: str, check: Callable[[], str | None], remedy: str = "") -> bool:
        if fault := self.ranks.first_fault(check()):
            message = f"{name} {fault}. It is not used, so training may be slower and take more memory. {remedy}"
            self.emit(Notice(message=message.strip(), warning=True))
        return not fault

    def _common_features(self) -> set[Feature]:
        first, *others = self.ranks.gather_objects(features_of(self.ranks.device, self.dtype))
        return set(first).intersection(*others)

    def _best_of(self, rivals: list[Kernel], network: Network) -> Kernel | None:
        working = filter(self._works, rivals)
        best = next(working, None)
        if best is None or not best.is_optional or self.plan.kernels == "fused":
            return best
        # Which scan is faster depends on the card and the model's width.
        probe = Probe(self.ranks.device, self.dtype, _RACED_TOKENS, network.model.config.hidden_size)
        rivals = [best, *working]
        return min(rivals, key=lambda kernel: self._seconds(kernel, probe)) if len(rivals) > 1 else best

    def _works(self, kernel: Kernel) -> bool:
        """PyTorch code needs no check here: it is the same on every machine, and the tests hold it."""
        if not kernel.needs:
            return True
        probe = Probe(self.ranks.device, self.dtype)
        if self.plan.kernels == "fused" and kernel.is_optional:
            if fault := self.ranks.first_fault(kernel.fault(probe)):
                raise _not_fused(f"{kernel.name} {fault}")
            return True
        return self.passes(kernel.name, lambda: kernel.fault(probe), kernel.needs[-1].remedy)

    def _seconds(self, kernel: Kernel, probe: Probe) -> float:
        comparison = kernel.compare(probe)
        return max(self.ranks.gather_objects(comparison.seconds(comparison.kernel)))


def _not_fused(cause: str) -> JobError:
    return JobError(f"plan.kernels is fused, but {cause}. Set it to auto, or mend that. {INSTALL_FUSED}")
