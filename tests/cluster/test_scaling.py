"""How many workers a run gets, on a launcher whose machines come and go by script."""

from dataclasses import replace

import pytest

from orchestrator import DoesNotFitError, Run
from orchestrator.cluster import scaling
from orchestrator.cluster.failures import Cause, Failure
from orchestrator.cluster.in_process import InProcessLauncher
from orchestrator.runtime.context import verb_context
from orchestrator.runtime.request import checked_request
from orchestrator.runtime.run import run_job
from orchestrator.spec.events import Stepped
from tests.support.command import curve


class ScriptedLauncher(InProcessLauncher):
    """Has room for `room` workers, and after a step in `changes` for that many. One worker does the work of all."""

    def __init__(self, room, changes=None):
        super().__init__()
        self.room = room
        self.changes = changes or {}

    def probe(self):
        return super().probe() * self.room

    def most_workers(self, wanted):
        return self.room

    def attempt(self, assignment, emit, should_stop):
        def hear(event):
            emit(event)
            if isinstance(event, Stepped):
                self.room = self.changes.pop(event.step, self.room)
                if self.room < assignment.plan.workers:
                    raise ConnectionError

        alone = replace(assignment, plan=assignment.plan.model_copy(update={"workers": 1}))
        failure = super().attempt(alone, hear, should_stop)
        if self.room < assignment.plan.workers:
            return Failure(cause=Cause.DISCONNECTED, message="a machine was lost")
        return failure


def run_on(launcher, job):
    with verb_context([], job.output.path) as context:
        run_job(checked_request(job, None, True, None), context, launcher)
    return Run(job.output.path)


KEYS = {"train.steps": 8, "data.eval": None, "output.checkpoint_every": 2, "plan.zero": 0}
ELASTIC = {**KEYS, "resources.workers": {"min": 2, "max": 3}}


def test_a_run_shrinks_with_a_lost_machine_and_grows_to_its_limit_when_more_join(tiny_job, train, monkeypatch):
    monkeypatch.setattr(scaling, "_LOOK_EVERY_SECONDS", 0)
    run = run_on(ScriptedLauncher(room=3, changes={3: 2, 5: 4}), tiny_job(ELASTIC))
    shrunk, grown = run.summary["recoveries"]
    assert (shrunk["old_plan"]["workers"], shrunk["new_plan"]["workers"]) == (3, 2)
    assert (grown["cause"], grown["new_plan"]["workers"], grown["steps_lost"]) == ("more machines have joined", 3, 0)
    assert curve(run.metrics) == pytest.approx(curve(train(tiny_job(KEYS)).metrics), rel=1e-4)


def test_a_cluster_that_is_too_small_is_refused(tiny_job):
    with pytest.raises(DoesNotFitError, match=r"needs 2 worker.* has room for 1\. Lower resources\.workers"):
        run_on(ScriptedLauncher(room=1), tiny_job(ELASTIC))
