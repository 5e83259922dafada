"""What `tune` has measured."""

from collections.abc import Iterable

from pydantic import BaseModel

from orchestrator.spec.events import Event
from orchestrator.spec.plan import Plan

DEFAULT_BUDGET = "15m"


class PlanTrial(BaseModel, frozen=True):
    plan: Plan
    fits: bool
    predicted_memory_bytes: int | None
    peak_memory_bytes: int | None = None
    tokens_per_second: float | None = None
    compile_seconds: float = 0.0
    """What compiling adds to the start of a run."""
    cause: str | None = None
    """Why it does not fit."""


class Compiled(Event):
    """A trial's workers have compiled the layers, or failed to."""

    seconds: float
    fault: str | None = None


def quickest(trials: Iterable[PlanTrial], tokens: float) -> PlanTrial:
    """Returns the trial, among those that fit, whose plan would end a run of so many tokens first."""
    seconds = {}
    for trial in trials:
        if trial.tokens_per_second:
            seconds[trial] = trial.compile_seconds + tokens / trial.tokens_per_second
    return min(seconds, key=seconds.__getitem__)


class Tuning(Event):
    """What `tune` returns."""

    plan: Plan
    """Of those that fit, the one that ends this job first."""
    trials: list[PlanTrial]
    """In the order in which they ended."""
    valid_plans: int
    memory_limit_bytes: int
    """What a trial's worker was allowed, which is less than a run's is."""
    model_loads: int
    seconds: float
    complete: bool
    """False if the time ran out before the candidates did."""

    @property
    def winner(self) -> PlanTrial:
        return next(trial for trial in self.trials if trial.plan == self.plan)
