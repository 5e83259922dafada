"""Events reach the driver once and in order, whichever calls a network fault hits."""

import random
import time
from functools import partial

from ray.exceptions import ActorUnavailableError

from orchestrator.runtime import mailbox
from orchestrator.runtime.mailbox import Courier, Mailbox, call_until_answered
from orchestrator.spec.events import Checkpointed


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
        with Courier(over_a_bad_network(box.post, rank, faults), rank) as courier:
            for step in range(100 * rank, 100 * rank + 100):
                courier.emit(Checkpointed(step=step))
                time.sleep(0.001)
        collect = over_a_bad_network(box.collect, 7 + rank, faults)
        for _ in range(5):
            heard += call_until_answered(partial(collect, True, len(heard)))
    assert [event.step for event in heard] == list(range(200))
    assert courier.order is True and set(faults) == {"lost", "answer lost"}
