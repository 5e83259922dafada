"""The record of a kernel: what it replaces, where it applies, its self-check, and what the planner traces for it."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.models.kernel_api.features import Feature
from orchestrator.models.kernel_api.self_check import TOLERANCE, Comparison, Probe
from orchestrator.spec.errors import first_words
from orchestrator.spec.plan import LongContext, Plan


class Setting(NamedTuple):
    """What of a plan changes the code that runs: which kernels apply, and so what the planner traces."""

    stage_3: bool = False
    packing: bool = False
    compiled: bool = False
    long_context: LongContext = LongContext()
    tree_tokens: int = 0
    """Where prefixes are shared, the most tokens that a row computes."""

    @classmethod
    def of(cls, plan: Plan) -> "Setting":
        tree_tokens = plan.micro_batch_tokens if plan.share_prefixes else 0
        return cls(plan.zero == 3, plan.packing, plan.compile, plan.long_context, tree_tokens)


def _anywhere(_setting: Setting) -> bool:
    return True


def uncompiled(setting: Setting) -> bool:
    """The compiler fuses by itself, and would take each layer with a replaced module for another."""
    return not setting.compiled


def is_of_transformers(module: object, names: Container[str]) -> bool:
    """Says whether it is of one of these classes. A model's own code may use the same names for something else."""
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.models.")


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

    @property
    def is_optional(self) -> bool:
        """Whether it comes from a package that users install themselves. `plan.kernels: fused` insists on those."""
        return any(feature.optional_package for feature in self.needs)

    def fault(self, probe: Probe) -> str | None:
        """The self-check. Gives what is wrong, or None if its outputs and gradients are the reference's."""
        try:
            error = self.compare(probe).error()
        except Exception as failure:  # a build for another torch or CUDA fails in any way
            return f"is broken ({first_words(failure)})"
        return None if error <= TOLERANCE[probe.dtype] else f"gives wrong results (off by {error:.0%} in a self-check)"
