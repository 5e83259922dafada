"""What to do after a failed attempt."""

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
    """The last step that was finished before it."""
    made_steps: bool


class RetryPolicy:
    """Raises when trying again has no prospect. Lost machines have a budget of their own."""

    def __init__(self, log: object) -> None:
        self._log = log
        self._setbacks: list[FailedAttempt] = []

    def note(self, failed_attempt: FailedAttempt) -> None:
        self._setbacks.append(failed_attempt)
        failure = failed_attempt.failure
        if failure.error:
            raise failure.error
        if failure.cause == Cause.CRASH:
            raise RunError(f"{failure.message}\nThe traceback is in {self._log}.")
        if (
            sum(each.failure.cause == Cause.STUCK for each in self._setbacks if each.step == failed_attempt.step)
            >= MOST_STUCK
        ):
            raise RunError(
                f"{failure.message}, again after step {failed_attempt.step}. Check the network between the nodes; "
                "if they are only slow, raise resources.collective_timeout."
            )
        losses = [each for each in self._setbacks if each.failure.cause != Cause.MEMORY]
        idle = sum(not each.made_steps for each in losses[-MOST_LOSSES_WITHOUT_A_STEP:])
        if len(losses) > MOST_LOSSES or idle == MOST_LOSSES_WITHOUT_A_STEP:
            raise RunError(
                f"{failure.message}; giving up after {len(losses)} such attempts. Check that no other job holds the "
                f"cluster's resources, and see {self._log}. The same command resumes."
            )

    def suspects_memory(self) -> bool:
        """The kernel kills without a word. Twice under one plan, and no further the second time, looks like that."""
        if len(self._setbacks) < 2:
            return False
        earlier, last = self._setbacks[-2:]
        both_killed = earlier.failure.cause == last.failure.cause == Cause.KILLED
        return both_killed and earlier.plan == last.plan and last.step <= earlier.step
