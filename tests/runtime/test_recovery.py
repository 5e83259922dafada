"""Which failures are tried again, and for how long."""

import pytest
import torch

from orchestrator import DoesNotFitError, JobError, Plan, Run, RunError
from orchestrator.cluster.failures import Cause, Failure, root_cause
from orchestrator.cluster.in_process import InProcessLauncher
from orchestrator.runtime.recovery import MOST_LOSSES_WITHOUT_A_STEP, FailedAttempt, RetryPolicy
from orchestrator.spec.events import Planned, Stepped
from tests.support.command import curve
from tests.support.in_process import run_in_process

PLAN = Plan(micro_batch=4, micro_batch_tokens=100)


def failed_attempt(cause, step=5, made_steps=True):
    return FailedAttempt(Failure(cause=cause, message="it broke"), PLAN, step, made_steps)


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


def test_the_rank_that_ran_out_of_memory_explains_its_peers():
    with pytest.raises(RuntimeError) as refusal:
        allocate_too_much()
    peer = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1234")
    assert root_cause([Failure.of(peer, 0), Failure.of(refusal.value, 1)]).message == "worker 1 ran out of memory"
    assert Failure.of(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), 0).cause == Cause.MEMORY


def test_lost_machines_are_forgiven_while_training_advances():
    policy = RetryPolicy("log")
    for step in range(200):
        policy.note(failed_attempt(Cause.KILLED, step))
        assert not policy.suspects_oom()
    with pytest.raises(RunError, match="giving up"):
        for _ in range(MOST_LOSSES_WITHOUT_A_STEP):
            policy.note(failed_attempt(Cause.DISCONNECTED, made_steps=False))


def test_two_kills_at_one_place_look_like_memory():
    policy = RetryPolicy("log")
    policy.note(failed_attempt(Cause.KILLED))
    policy.note(failed_attempt(Cause.KILLED))
    assert policy.suspects_oom()


def test_being_stuck_twice_at_one_step_ends_the_run():
    policy = RetryPolicy("log")
    policy.note(failed_attempt(Cause.STUCK))
    with pytest.raises(RunError, match=r"resources\.collective_timeout"):
        policy.note(failed_attempt(Cause.STUCK))


def interfering(action, plans):
    """Records the plans, and calls `action` in the worker at step 3."""

    def on_event(event):
        if isinstance(event, Planned):
            plans.append(event.plan)
        if isinstance(event, Stepped) and event.step == 3:
            action()

    return on_event


def test_an_error_in_the_code_is_shown_as_its_cause_and_not_retried(tiny_job, train):
    job, plans = tiny_job(), []
    with pytest.raises(
        RunError, match=r"^worker 0 failed with ZeroDivisionError: division by zero\nThe traceback is in"
    ):
        train(job, interfering(lambda: 1 / 0, plans))
    assert len(plans) == 1 and Run(job.output.path).status == "failed"


def test_an_error_in_the_job_is_not_retried(tiny_job, train, tiny_model):
    adapter = {"type": "lora", "also_train": ["crossattention"]}
    job = tiny_job({"model.path": str(tiny_model("gpt2", add_cross_attention=True)), "adapter": adapter})
    with pytest.raises(JobError, match="no gradient reaches"):
        train(job, interfering(None, plans := []))
    assert len(plans) <= 1


def test_the_ladder_holds_its_pins_never_repeats_and_ends_with_status_3(tiny_job, train):
    job, plans = tiny_job({"plan.zero": 0, "plan.recompute": 0, "output.checkpoint_every": 2}), []
    with pytest.raises(DoesNotFitError) as refusal:
        train(job, interfering(allocate_too_much, plans))
    assert refusal.value.exit_status == 3
    assert len(set(plans)) == len(plans) > 1
    assert {(plan.zero, plan.recompute) for plan in plans} == {(0, 0)}
    assert len(Run(job.output.path).summary["recoveries"]) == len(plans) - 1
    assert curve(train(job).metrics) == pytest.approx(curve(train(tiny_job()).metrics), rel=1e-4)


class WarnedOnce(InProcessLauncher):
    """Its machine is warned at step 2. It notes how many machines are held whenever a checkpoint is verified."""

    def __init__(self):
        super().__init__()
        self.held, self.held_while_verifying, self.is_warned = 0, [], False

    def ask_for(self, workers):
        self.held = workers

    def is_losing_machines(self):
        return self.is_warned

    def check(self, folder, files):
        self.held_while_verifying.append(self.held)
        return super().check(folder, files)

    def attempt(self, assignment, emit, should_stop):
        def hear(event):
            self.is_warned |= isinstance(event, Stepped) and event.step == 2
            emit(event)

        self.is_warned = False
        return super().attempt(assignment, hear, should_stop)


def test_a_warning_saves_the_step_and_machines_are_held_during_the_recovery(tiny_job):
    job, host = tiny_job({"data.eval": None}), WarnedOnce()
    run_in_process(job, launcher=host)
    (recovery,) = Run(job.output.path).summary["recoveries"]
    assert (recovery["cause"], recovery["step"], recovery["steps_lost"]) == ("a machine was warned of its end", 2, 0)
    assert (host.held_while_verifying, host.held) == ([1], 0)
