"""Tells Ray when the cloud is about to take this spot machine back, so that a run on it saves in time.

Ray does not ask the cloud itself. The spot clusters' files start this on each worker, after Ray:

    python -m orchestrator.cluster.ray.spot aws --address HEAD:6379

Nothing else starts it, so no other process of ours calls a metadata address.
"""

import argparse
import json
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from typing import NamedTuple

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2

_METADATA = "http://169.254.169.254"  # the same on all three clouds
_SECONDS_BETWEEN_LOOKS = 1


def _ask(url: str, headers: dict[str, str], method: str = "GET") -> str:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(urllib.request.Request(url, headers=headers, method=method), timeout=5) as answer:
        return answer.read().decode()


def _aws_warns(metadata: str) -> bool:
    """Until there is a warning, the answer is 404."""
    token = _ask(f"{metadata}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    notice = _ask(f"{metadata}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    return "action" in json.loads(notice)


def _gcp_warns(metadata: str) -> bool:
    return _ask(f"{metadata}/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"}).strip() == "TRUE"


def _azure_warns(metadata: str) -> bool:
    """The events include those of other machines in the same group."""
    headers = {"Metadata": "true"}
    events = json.loads(_ask(f"{metadata}/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
    evicted = [name for event in events if event["EventType"] == "Preempt" for name in event["Resources"]]
    if not evicted:
        return False
    return _ask(f"{metadata}/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers) in evicted


class Cloud(NamedTuple):
    warns: Callable[[str], bool]
    seconds_of_warning: int


CLOUDS = {"aws": Cloud(_aws_warns, 120), "gcp": Cloud(_gcp_warns, 30), "azure": Cloud(_azure_warns, 30)}


def wait_for_warning(cloud: Cloud, metadata: str) -> None:
    while True:
        with suppress(OSError, HTTPException, ValueError):  # the service is away at times
            if cloud.warns(metadata):
                return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _this_node(address: str) -> str:
    with ray.init(address, log_to_driver=False):
        return ray.get_runtime_context().get_node_id()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cloud", choices=CLOUDS)
    parser.add_argument("--address", required=True, help="the head's host:port")
    parser.add_argument("--node-id", help="Ray's id of this node, if the machine has several")
    parser.add_argument("--metadata", default=_METADATA, help="the address of the cloud's metadata service")
    arguments = parser.parse_args()
    cloud = CLOUDS[arguments.cloud]
    node = arguments.node_id or _this_node(arguments.address)
    print(f"Watching for a warning to the node {node}.", flush=True)
    wait_for_warning(cloud, arguments.metadata)
    deadline_ms = int((time.time() + cloud.seconds_of_warning) * 1000)
    reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    GcsClient(arguments.address).drain_node(node, reason, "The cloud takes this spot machine back.", deadline_ms)
    print("The warning has come, and Ray drains the node.", flush=True)


if __name__ == "__main__":
    main()
