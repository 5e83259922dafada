"""Asking an autoscaler for machines, and hearing what it does about that."""

from dataclasses import dataclass, field
from typing import Any

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2

from orchestrator.cluster.launcher import Supply


@dataclass
class Autoscaler:
    """It asks with one placement group for each worker.

    Those end with the process, while Ray's `request_resources` would keep the machines of a killed run up for good.
    """

    slot: dict[str, float]
    _groups: list[Any] = field(default_factory=list)

    def ask_for(self, workers: int) -> None:
        """A group holds its slot once there is one, so ask for none before the workers start."""
        while len(self._groups) < workers:
            self._groups.append(ray.util.placement_group([self.slot]))
        while len(self._groups) > workers:
            ray.util.remove_placement_group(self._groups.pop())

    def supply(self) -> Supply:
        state = _autoscaler_state()
        refused = " ".join(request.details for request in state.infeasible_gang_resource_requests)
        failures = sorted(state.failed_instance_requests, key=lambda request: request.failed_ts)
        requested = sum(request.count for request in state.pending_instance_requests)
        return Supply(
            starting=len(state.pending_instances) + requested,
            never=sum(group.id.hex() in refused for group in self._groups),
            failure=" ".join(failures[-1].reason.split())[:300] if failures else None,
        )


def _autoscaler_state() -> Any:
    """Ray's public status leaves out what cannot be supplied. It is empty without an autoscaler of version 2."""
    reply = autoscaler_pb2.GetClusterStatusReply()
    reply.ParseFromString(GcsClient(ray.get_runtime_context().gcs_address).get_cluster_status(timeout_s=30))
    return reply.autoscaling_state
