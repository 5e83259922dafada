"""Events reach the driver once and in order, whichever calls a network fault hits."""

import json
import random
import subprocess
import sys
import time
from functools import partial

import pytest
from ray.exceptions import ActorUnavailableError

from orchestrator.cluster.ray import mailbox
from orchestrator.cluster.ray.mailbox import EventSender, Mailbox, call_until_answered
from orchestrator.engine.assignment import Signal
from orchestrator.spec.events import Checkpointed
from tests.support.cluster import quiet_environment


def over_a_bad_network(method, seed, faults):
    """Of its calls, a quarter never arrive, and a quarter lose their answer."""
    draw = random.Random(seed)

    def call(*arguments):
        fate = draw.choice(["lost", "answer lost", "fine", "fine"])
        answer = None if fate == "lost" else method(*arguments)
        if fate != "fine":
            faults.append(fate)
            raise ActorUnavailableError("RPC error: Socket closed", None)
        return answer

    return call


def test_no_event_is_lost_or_doubled(monkeypatch):
    monkeypatch.setattr(mailbox, "POLL_SECONDS", 0.001)
    box, faults, heard = Mailbox(), [], []
    for rank in range(2):
        with EventSender(over_a_bad_network(box.post, rank, faults), rank) as sender:
            for step in range(100 * rank, 100 * rank + 100):
                sender.emit(Checkpointed(step=step))
                time.sleep(0.001)
        collect = over_a_bad_network(box.collect, 7 + rank, faults)
        for _ in range(5):
            heard += call_until_answered(partial(collect, Signal.STOP, len(heard)))
    assert [event.step for event in heard] == list(range(200))
    assert sender.order is Signal.STOP and set(faults) == {"lost", "answer lost"}


_ON_RAY = """
import time, ray
from orchestrator.cluster.ray.mailbox import EventSender, Mailbox, call_until_answered
from orchestrator.engine.assignment import Signal
from orchestrator.spec.events import Checkpointed

ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
box, faults = ray.remote(Mailbox).remote(), []

def post(*arguments):
    faults.append(None)
    order = ray.get(box.post.remote(*arguments))
    faults.pop()
    return order

with EventSender(post, 0) as sender:
    for step in range(100):
        sender.emit(Checkpointed(step=step))
        time.sleep(0.1)
heard = call_until_answered(lambda: ray.get(box.collect.remote(Signal.GO_ON, 0)))
assert faults and [event.step for event in heard] == list(range(100)), (faults, heard)
"""


@pytest.mark.slow
def test_rays_own_network_faults_lose_no_event():
    faults = {"num_failures": -1, "req_failure_prob": 15, "resp_failure_prob": 15, "in_flight_failure_prob": 0}
    injected = {"RAY_testing_rpc_failure": json.dumps({"CoreWorkerService.grpc_client.PushTask": faults})}
    with quiet_environment() as env:
        done = subprocess.run([sys.executable, "-c", _ON_RAY], env=env | injected, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
