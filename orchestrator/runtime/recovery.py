"""Decides whether a failed attempt is followed by another."""

from typing import NamedTuple

from orchestrator.cluster.failures import Cause, Failure
from orchestrator.spec.errors import RunError
from orchestrator.spec.plan import Plan

MOST_LOSSES = 1000
MOST_LOSSES_WITHOUT_A_STEP = 10
MOST_STUCK = 2


class FailedAttempt(NamedTuple):
    failure: Failure
    plan: Plan
    step: int
    """The last step that was finished before the failure."""
    made_steps: bool


class RetryPolicy:
    """It keeps the failed attempts. Running out of memory counts against no limit, as each retry has a leaner plan."""

    def __init__(self, log: object) -> None:
        self._log = log
        self._attempts: list[FailedAttempt] = []

    def note(self, attempt: FailedAttempt) -> None:
        """Raises if trying again has no prospect."""
        self._attempts.append(attempt)
        failure = attempt.failure
        if failure.error:
            raise failure.error
        if failure.cause == Cause.CRASH:
            raise RunError(f"{failure.message}\nThe traceback is in {self._log}.")
        causes_at_this_step = [earlier.failure.cause for earlier in self._attempts if earlier.step == attempt.step]
        if causes_at_this_step.count(Cause.STUCK) >= MOST_STUCK:
            raise RunError(
                f"{failure.message}, again after step {attempt.step}. Check the network between the nodes; "
                "if they are only slow, raise resources.collective_timeout."
            )
        losses = [earlier for earlier in self._attempts if earlier.failure.cause != Cause.MEMORY]
        without_a_step = sum(not loss.made_steps for loss in losses[-MOST_LOSSES_WITHOUT_A_STEP:])
        if len(losses) > MOST_LOSSES or without_a_step == MOST_LOSSES_WITHOUT_A_STEP:
            raise RunError(
                f"{failure.message}; giving up after {len(losses)} such attempts. Check that no other job holds the "
                f"cluster's resources, and see {self._log}. The same command resumes."
            )

    def suspects_oom(self) -> bool:
        """The OOM killer leaves no word. Two kills under one plan, with no progress between them, look like it."""
        if len(self._attempts) < 2:
            return False
        earlier, last = self._attempts[-2:]
        both_killed = earlier.failure.cause == last.failure.cause == Cause.KILLED
        return both_killed and earlier.plan == last.plan and last.step <= earlier.step
