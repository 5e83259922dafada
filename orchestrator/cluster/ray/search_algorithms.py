"""Ray Tune's distributions, its Optuna search and ASHA, as a sweep uses them."""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

_FIRST_RUNG_PERCENT = 25  # earlier, a warm-up would decide


def distribution(name: str) -> Callable[..., Any]:
    """Gives the function that makes a distribution such as `loguniform`."""
    return getattr(tune, name)


def optuna_search(domains: Mapping[str, Any], seed: int, mode: str) -> Any:
    """Gives a searcher whose metric is called `value`. A domain that Optuna lacks raises ValueError."""
    from ray.tune.search.optuna import OptunaSearch  # Optuna is an extra

    return OptunaSearch(OptunaSearch.convert_search_space(domains), metric="value", mode=mode, seed=seed)


def asha(earlier_trials: Iterable[Mapping[float, float]]) -> ASHAScheduler:
    """Gives a scheduler that stops the worse half of the trials at a quarter of the steps, and again at half.

    Args:
        earlier_trials: For each trial that ended in an earlier start, its costs by the percentage of steps done.
    """
    scheduler = ASHAScheduler(
        "percent_done", "value", "min", max_t=100, grace_period=_FIRST_RUNG_PERCENT, reduction_factor=2
    )
    for number, costs in enumerate(earlier_trials):
        trial = SimpleNamespace(trial_id=f"earlier-{number}")
        scheduler.on_trial_add(None, trial)
        for percent_done, cost in costs.items():
            scheduler.on_trial_result(None, trial, {"percent_done": percent_done, "value": cost})
    return scheduler
