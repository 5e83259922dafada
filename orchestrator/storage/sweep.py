"""A sweep's folder: a record of its trials, a run folder for each, and the best job."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from orchestrator.spec.errors import JobError, RunError
from orchestrator.spec.job import Job
from orchestrator.spec.paths import anchor, joined
from orchestrator.spec.yaml_text import parse
from orchestrator.storage.formats import Stored
from orchestrator.storage.lease import live_owner, stop_owner
from orchestrator.storage.location import Location
from orchestrator.storage.retry import explaining_storage
from orchestrator.storage.run import Run
from orchestrator.storage.run_folder import LOG_FILE, Finite, contents, read_if_there

if TYPE_CHECKING:
    import pandas


class Trial(BaseModel):
    number: int
    overrides: dict[str, Any]
    status: Literal["unfinished", "finished", "pruned", "failed"] = "unfinished"
    steps: int = 0
    value: Finite = None
    """The metric, as it was last evaluated."""
    scores: dict[float, float] = Field(default_factory=dict)
    """What the scheduler was told, by the percentage of the steps."""
    error: str | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the trial is over. Any other is run, or run again, when the sweep resumes."""
        return self.status in ("finished", "pruned")


class Record(Stored):
    """The content of `sweep.json`."""

    kind: Literal["orchestrator sweep"]
    metric: str
    higher_is_better: bool = False
    identity: dict[str, Any]
    """What must be the same for trials to be comparable."""
    trials: list[Trial] = Field(default_factory=list)

    @property
    def best(self) -> Trial | None:
        finished = [trial for trial in self.trials if trial.status == "finished" and trial.value is not None]
        pick = max if self.higher_is_better else min
        return pick(finished, key=lambda trial: trial.value or 0, default=None)


class SweepFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.location = Location(path)
        self.record_file = self.location / "sweep.json"
        self.best_job_file = self.location / "best.yaml"
        self.log_file = self.location / LOG_FILE

    def trial_path(self, number: int) -> str:
        return joined(self.path, f"trial-{number:03d}")

    def record(self) -> Record | None:
        return read_if_there(Record, self.record_file)

    def refuse_if_foreign(self) -> None:
        foreign = [self.location.name] if self.location.is_file() else contents(self.location)
        if foreign and self.record() is None:
            raise JobError(
                f"output.path: {self.location} is not a sweep's folder; {foreign[0]} is there. Name a new or empty one."
            )


class Sweep:
    """A sweep. Its folder is read anew at each access, so this can follow a sweep that is under way."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: str = anchor(path, Path.cwd())
        self._folder = SweepFolder(self.path)
        self.metric = self._record().metric

    def __repr__(self) -> str:
        return f"Sweep({self.path!r})"

    @property
    def status(self) -> Literal["running", "stopped", "finished"]:
        if live_owner(self._folder.location):
            return "running"
        if self._folder.best_job_file.exists():
            return "finished"
        return "stopped"

    def stop(self) -> None:
        """Asks the trials to stop after a checkpoint, and waits until they have."""
        stop_owner(self._folder.location, self.status)

    @property
    def best(self) -> Run:
        """The finished trial with the best metric."""
        best = self._record().best
        if best is None:
            raise RunError(f"no trial of {self.path} has finished yet.")
        return Run(self._folder.trial_path(best.number))

    @property
    def best_job_file(self) -> str:
        """The job with the best trial's values, and a run folder of its own. It is written when the sweep ends."""
        return str(self._folder.best_job_file)

    @property
    def best_job(self) -> Job:
        with explaining_storage(self.path):
            return Job(**parse(self._folder.best_job_file.read(), self.best_job_file))

    @property
    def trials(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self._rows(self._record()))

    @property
    def summary(self) -> dict[str, Any]:
        """The paths of the best run and job, where there are any yet, and one mapping for each trial."""
        record = self._record()
        status = self.status
        best = record.best
        return {
            "status": status,
            "metric": self.metric,
            "best": best and str(Location(self._folder.trial_path(best.number))),
            "best_job": self.best_job_file if status == "finished" else None,
            "trials": self._rows(record),
        }

    def _rows(self, record: Record) -> list[dict[str, Any]]:
        return [
            {
                "trial": trial.number,
                **trial.overrides,
                "status": trial.status,
                "steps": trial.steps,
                self.metric: trial.value,
                "path": str(Location(self._folder.trial_path(trial.number))),
                "error": trial.error,
            }
            for trial in record.trials
        ]

    def _record(self) -> Record:
        with explaining_storage(self.path):
            record = self._folder.record()
        if record is None:
            raise JobError(f"{self._folder.location} is not a sweep's folder. Give the output.path of one.")
        return record


def run_or_sweep(path: str | os.PathLike[str]) -> Run | Sweep:
    with explaining_storage(os.fspath(path)):
        is_sweep = SweepFolder(anchor(path, Path.cwd())).record_file.is_file()
    if is_sweep:
        return Sweep(path)
    return Run(path)
