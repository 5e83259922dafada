"""Where a sweep's next point comes from."""

from typing import Any, Protocol

from orchestrator.cluster.ray.search_algorithms import distribution, optuna_search
from orchestrator.commands.sweep.request import SweepRequest
from orchestrator.commands.sweep.space import Point, Space
from orchestrator.spec.errors import JobError
from orchestrator.storage.sweep import Trial


class Suggester(Protocol):
    def suggest(self, number: int) -> Point:
        """Gives the point of the trial with this number, counted from 1."""

    def learn(self, trial: Trial) -> None:
        """Takes note of a trial that has ended, perhaps in an earlier start."""


def suggester_for(request: SweepRequest, earlier_trials: int) -> Suggester:
    if request.search == "optuna":
        seed = request.seed + earlier_trials  # else it would repeat its first draws
        return _Optuna(request.space, seed, mode="max" if request.higher_is_better else "min")
    return _Listed(request.points)


class _Listed:
    def __init__(self, points: list[Point]) -> None:
        self._points = points

    def suggest(self, number: int) -> Point:
        return self._points[number - 1]

    def learn(self, trial: Trial) -> None:
        pass


class _Optuna:
    """It chooses among a list's positions, as it cannot store values such as lists."""

    def __init__(self, space: Space, seed: int, mode: str) -> None:
        self._lists = {key: axis for key, axis in space.axes.items() if isinstance(axis, list)}
        choice = distribution("choice")
        domains = space.axes | {key: choice(list(range(len(axis)))) for key, axis in self._lists.items()}
        try:
            self._search = optuna_search(domains, seed, mode)
        except ValueError as error:
            raise JobError(f"the space: {error}. Use a uniform distribution, or search at random.") from None
        self._suggested: set[int] = set()

    def suggest(self, number: int) -> Point:
        self._suggested.add(number)
        drawn = self._search.suggest(str(number))
        return {key: self._lists[key][value] if key in self._lists else value for key, value in drawn.items()}

    def learn(self, trial: Trial) -> None:
        failed = trial.status == "failed" or trial.value is None
        if trial.number in self._suggested:
            self._search.on_trial_complete(str(trial.number), None if failed else {"value": trial.value}, failed)
        elif not failed:
            self._search.add_evaluated_point(self._as_drawn(trial.overrides), trial.value)

    def _as_drawn(self, point: Point) -> dict[str, Any]:
        return {key: self._lists[key].index(value) if key in self._lists else value for key, value in point.items()}
