"""Ray Tune's side of a search. A trial's actor only steers: its workers are Ray Train's, so it asks for no CPU."""

import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import Searcher

from orchestrator.cluster.environment import environment
from orchestrator.cluster.failures import Failure
from orchestrator.cluster.library_logs import logging_to
from orchestrator.spec.errors import RunError
from orchestrator.spec.events import Event, LibraryLog, Listener

_HEARTBEAT_SECONDS = 1.0
_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # most results are only signs of life
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # its pickled state is never read
}


class Scored(Event):
    """A scheduler decides on these. A lower value is better."""

    percent_done: float
    value: float


class Ended(Event):
    """A trial's last event, unless it is stopped."""

    failure: Failure | None = None


class Runner(Protocol):
    """It lives in a trial's actor, and serves one trial after another."""

    def begin(self, proposal: Any, emit: Listener) -> None:
        """Ends the trial before, and starts this one in the background."""

    def close(self) -> None:
        """Gives all workers back."""


class Search(Protocol):
    """It lives in the driver, proposes trials and hears their events."""

    def propose(self) -> Any | None:
        """Gives the next trial. If none is under way, None ends the search."""

    def hear(self, proposal: Any, event: Event) -> None: ...

    def conclude(self, proposal: Any, lost: bool) -> None:
        """The trial has ended, a scheduler has stopped it, or its actor was `lost`."""


def search_with_tune(
    search: Search,
    runner: Runner,
    side_by_side: int,
    should_stop: Callable[[], bool],
    emit: Listener,
    scheduler: TrialScheduler | None = None,
) -> None:
    # On the driver's node, which outlives spot machines and sees the driver's files.
    trainable = tune.with_resources(
        tune.with_parameters(_Trial, runner=runner), {f"node:{ray.util.get_node_ip_address()}": 0.001}
    )
    searcher = _Searcher(search, side_by_side)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, environment(**_SETTINGS), logging_to(emit):
        settings = tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        run = tune.RunConfig(
            name="search",
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            storage_path=scratch,
            verbose=0,
            stop=_Stopper(should_stop),
            callbacks=[_EventRelay(searcher)],
        )
        try:
            tune.Tuner(trainable, tune_config=settings, run_config=run).fit()
        except tune.TuneError as error:
            emit(LibraryLog(text=traceback.format_exc()))
            raise RunError("Ray Tune lost hold of its trials; the log has the cause. Run it again.") from error


class _Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], runner: Runner) -> None:
        self._runner = runner
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Leaves the work to `step`: an actor that died in here would end the whole search."""
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._not_begun = new_config["proposal"]
        return True

    def step(self) -> dict[str, Any]:
        """Returns at once for a score or the end, and else soon enough for Tune to be able to stop the trial."""
        if self._not_begun is not None:
            self._runner.begin(self._not_begun, self._events.put)
            self._not_begun = None
        events: list[Event] = []
        with suppress(Empty):
            events.append(self._events.get(timeout=_HEARTBEAT_SECONDS))
            while not isinstance(events[-1], Scored | Ended):
                events.append(self._events.get_nowait())
        score = events[-1].model_dump() if events and isinstance(events[-1], Scored) else {}
        return {"events": events, "done": any(isinstance(event, Ended) for event in events), **score}

    def cleanup(self) -> None:
        self._runner.close()


class _Unpickled:
    """Tune copies and pickles its parts, for a way of resuming that is not used here."""

    def __deepcopy__(self, _: Any) -> "_Unpickled":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


class _Searcher(_Unpickled, Searcher):
    def __init__(self, search: Search, side_by_side: int) -> None:
        super().__init__()
        self.search = search
        self._side_by_side = side_by_side
        self.under_way: dict[str, Any] = {}

    def suggest(self, trial_id: str) -> Any:
        if len(self.under_way) >= self._side_by_side:
            return None
        proposal = self.search.propose()
        if proposal is None:
            return None if self.under_way else Searcher.FINISHED
        self.under_way[trial_id] = proposal
        return {"proposal": proposal}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if trial_id in self.under_way:
            self.search.conclude(self.under_way.pop(trial_id), lost=error)

    def save(self, checkpoint_path: str) -> None:
        """A search keeps its own record."""


class _EventRelay(_Unpickled, tune.Callback):
    def __init__(self, searcher: _Searcher) -> None:
        self._searcher = searcher

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        for event in result["events"]:
            self._searcher.search.hear(self._searcher.under_way[trial.trial_id], event)


class _Stopper(_Unpickled, tune.Stopper):
    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._should_stop()
