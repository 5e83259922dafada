"""The results of `tune`, kept in the cache: one folder for each job, and in it one file for each setting."""

from contextlib import suppress
from dataclasses import dataclass

from orchestrator.spec.tuning import Tuning
from orchestrator.storage.formats import Stored
from orchestrator.storage.location import Location


class _StoredTuning(Stored):
    tuning: Tuning


@dataclass(frozen=True)
class TuningFile:
    folder: Location
    setting: str

    @property
    def location(self) -> Location:
        return self.folder / f"{self.setting}.json"

    def read(self) -> Tuning | None:
        with suppress(FileNotFoundError, ValueError):
            return _StoredTuning.read(self.location).tuning
        return None

    def write(self, tuning: Tuning) -> None:
        _StoredTuning(tuning=tuning).write(self.location)

    def why_unused(self) -> str | None:
        """Says why `read` found no tuning. Returns None if the job was never tuned."""
        if self.location.exists():
            return f"The tuned plan in {self.location} is damaged, and is not used."
        if self.folder.children():
            return "This job was tuned for other hardware, resources or plan keys, so that plan is not used."
        return None
