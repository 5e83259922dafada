"""A run folder, as the SDK shows it."""

import os
from pathlib import Path
from typing import Any

from orchestrator.spec.job import Job
from orchestrator.spec.paths import anchor
from orchestrator.storage.lease import stop_owner
from orchestrator.storage.retry import explaining_storage
from orchestrator.storage.run_folder import RunFolder, Status


class Run:
    """A run. Its folder is read anew at each access, so this can follow a run that is under way."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: str = anchor(path, Path.cwd())
        with explaining_storage(self.path):
            self._folder = RunFolder.existing(self.path)

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def status(self) -> Status:
        """`running`, `stopped`, `failed`, `finished`, or `dead` when its process vanished."""
        return self._folder.status()

    @property
    def job(self) -> Job:
        return self._folder.job()

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`, with the status and the steps of this moment."""
        steps = max((line["step"] for line in self.metrics), default=0)
        return self._folder.summary().model_dump(mode="json") | {"status": self.status, "steps": steps}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One mapping for each step."""
        return self._folder.metrics()

    @property
    def checkpoints(self) -> list[int]:
        """The steps that have a complete checkpoint."""
        return self._folder.checkpoints.steps()

    @property
    def model_path(self) -> str:
        return str(self._folder.model)

    def stop(self) -> None:
        """Asks the run to stop after a checkpoint, and waits until it has."""
        stop_owner(self._folder.location, self.status)
