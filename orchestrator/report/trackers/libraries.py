"""The three libraries behind one interface. Each is imported when its tracker is opened."""

import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from orchestrator.spec.trackers import TrackerSpec
from orchestrator.storage.location import Location

Point = tuple[int, dict[str, float]]
"""A step, and its numbers."""

_PROJECT = "orchestrator"
_MLFLOW_LONGEST_VALUE = 500


class TrackedRun(NamedTuple):
    folder: Location
    settings: dict[str, Any]
    """The job, by dotted keys."""
    known_id: str | None
    """What the tracker called this run at an earlier start."""


class Tracker(Protocol):
    id: str

    def log(self, points: list[Point]) -> None: ...

    def finish(self, status: str) -> None: ...


class TensorBoard:
    def __init__(self, spec: TrackerSpec, run: TrackedRun) -> None:
        from tensorboardX import SummaryWriter

        folder = Path(spec.log_dir, run.folder.name) if spec.log_dir else run.folder.local_path / "tensorboard"
        self.id = str(folder)
        # The library's file names have whole seconds, so a quick restart would overwrite the last file.
        self._writer = SummaryWriter(self.id, flush_secs=5, filename_suffix=f".{time.time_ns()}")

    def log(self, points: list[Point]) -> None:
        for step, numbers in points:
            for name, value in numbers.items():
                self._writer.add_scalar(name, value, step)

    def finish(self, status: str) -> None:
        self._writer.close()


class MLflow:
    def __init__(self, spec: TrackerSpec, run: TrackedRun) -> None:
        from mlflow import MlflowClient, entities

        self._client = MlflowClient(spec.tracking_uri)
        self._entities = entities
        if run.known_id:
            self.id = run.known_id
            self._client.update_run(self.id, status="RUNNING")
            return
        name = spec.experiment_name or _PROJECT
        existing = self._client.get_experiment_by_name(name)
        experiment_id = existing.experiment_id if existing else self._client.create_experiment(name)
        created = self._client.create_run(experiment_id, tags=spec.tags, run_name=spec.run_name or run.folder.name)
        self.id = created.info.run_id
        for key, value in run.settings.items():
            self._client.log_param(self.id, key, str(value)[:_MLFLOW_LONGEST_VALUE])

    def log(self, points: list[Point]) -> None:
        now = int(1000 * time.time())
        metrics = [self._entities.Metric(*named, now, step) for step, numbers in points for named in numbers.items()]
        self._client.log_batch(self.id, metrics)

    def finish(self, status: str) -> None:
        self._client.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))


class WeightsAndBiases:
    def __init__(self, spec: TrackerSpec, run: TrackedRun) -> None:
        import wandb

        self.id = run.known_id or uuid.uuid4().hex[:12]
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", _PROJECT),
            "name": run.folder.name,
            "dir": str(run.folder) if run.folder.is_local else None,
        }
        options: dict[str, Any] = defaults | spec.model_dump(exclude={"type"}, exclude_none=True)
        settings = wandb.Settings(silent=True, console="off", disable_git=True)
        self._run = wandb.init(
            id=self.id, resume="allow", reinit="create_new", config=run.settings, settings=settings, **options
        )

    def log(self, points: list[Point]) -> None:
        for step, numbers in points:
            self._run.log(numbers, step=step)

    def finish(self, status: str) -> None:
        self._run.finish(exit_code=int(status != "finished"))


OPENERS: dict[str, Callable[[TrackerSpec, TrackedRun], Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}
