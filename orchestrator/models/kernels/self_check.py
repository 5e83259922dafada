"""The earlier place of `kernel_api.self_check`, until the engine imports from there."""

from orchestrator.models.kernel_api.self_check import Probe

__all__ = ["Probe"]
