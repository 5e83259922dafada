"""What each backend holds beside the activations: arithmetic read from its source, and checked against real runs."""

from orchestrator.planner.device_profile import DeviceProfile
from orchestrator.planner.sharding.base import Inventory, Sharding
from orchestrator.planner.sharding.plain import Offloaded, Plain
from orchestrator.planner.sharding.stage_1_and_2 import Stage1, Stage2
from orchestrator.planner.sharding.stage_3 import Stage3
from orchestrator.spec.plan import Plan

_BY_STAGE = (Plain, Stage1, Stage2, Stage3)


def sharding_of(inventory: Inventory, plan: Plan, device: DeviceProfile) -> Sharding:
    if plan.zero == 0 and plan.offload_optimizer == "cpu":
        return Offloaded(inventory, plan, device)
    return _BY_STAGE[plan.zero](inventory, plan, device)
