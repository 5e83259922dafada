"""Checkpoint folders. One counts only once its manifest, written last, lists its files with their checksums."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.spec.events import Progress, StateFile
from orchestrator.spec.json_text import to_json
from orchestrator.storage.formats import Stored, stored_content
from orchestrator.storage.location import Location
from orchestrator.storage.retry import with_retries

_MANIFEST = "checkpoint.json"
_CHECKSUM_THREADS = 4

Check = Callable[[Location, list[StateFile]], Iterable[str | None]]
"""Says, for each file of a checkpoint's folder, what is wrong with it, or gives None if it is intact."""


class Manifest(Stored):
    progress: Progress
    files: list[StateFile]
    sha256: str = ""
    """A checksum of `progress` and `files` as they were stored."""


def _checksum_of(content: dict[str, Any]) -> str:
    """Hashes the stored JSON and not the classes, whose later fields would make older checkpoints look altered."""
    return hashlib.sha256(to_json([content["progress"], content["files"]]).encode()).hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.progress.step


class DamagedCheckpointError(Exception):
    """A checkpoint's files do not match its manifest."""


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, run: Location) -> None:
        self._root = run / "checkpoints"
        self._damaged: set[int] = set()

    def folder(self, step: int) -> Location:
        return self._root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, oldest first, without those that `open` found damaged."""
        return [
            step
            for step in self._started_steps()
            if step not in self._damaged and (self.folder(step) / _MANIFEST).exists()
        ]

    def open(self, step: int, check: Check) -> Checkpoint:
        """Returns a checkpoint once its manifest and files are verified, or raises `DamagedCheckpointError`."""
        folder = self.folder(step)
        try:
            content = stored_content(folder / _MANIFEST)
            manifest = Manifest.model_validate(content)
            intact = manifest.sha256 == _checksum_of(content) and manifest.progress.step == step
        except ValueError:
            intact = False
        if intact:
            problem = next(filter(None, check(folder, manifest.files)), None)
        else:
            problem = f"{_MANIFEST} was altered"
        if problem:
            self._damaged.add(step)
            raise DamagedCheckpointError(f"the checkpoint {folder} is damaged: {problem}")
        return Checkpoint(folder, manifest)

    def commit(self, progress: Progress, files: list[StateFile]) -> None:
        """Writes the manifest, which makes the checkpoint count."""
        folder = self.folder(progress.step)
        listed = {_MANIFEST, *(file.name for file in files)}
        for child in folder.children():
            if child.name not in listed:  # from an attempt that was cut off at the same step
                child.remove()
        manifest = Manifest(progress=progress, files=files)
        manifest.sha256 = _checksum_of(json.loads(to_json(manifest)))
        manifest.write(folder / _MANIFEST)
        self._damaged.discard(progress.step)

    def prune(self, newest: int, keep: int, also: Collection[int]) -> None:
        """Deletes all but the latest `keep` checkpoints and those in `also`.

        Steps after `newest` are left alone, as a later checkpoint may be on its way.
        """
        complete = [step for step in self.steps() if step <= newest]
        kept = {*complete[-keep:], *also}
        for step in self._started_steps():
            if step < newest and step not in kept:
                self.discard(step)

    def discard(self, step: int) -> None:
        (self.folder(step) / _MANIFEST).remove()  # first, so that a half-deleted one does not count
        self.folder(step).remove()

    def _started_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", child.name) for child in self._root.children())
        return sorted(int(match[1]) for match in matches if match)


def sha256_of(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def damage(folder: Location, expected: StateFile) -> str | None:
    """Says what is wrong with one file of a checkpoint."""
    file = folder / expected.name
    size = with_retries(file.size)
    if size is None:
        return f"{expected.name} is missing"
    if size != expected.size:
        return f"{expected.name} has {size} of {expected.size} bytes"
    if with_retries(lambda: sha256_of(file.blocks())) != expected.sha256:
        return f"{expected.name} fails its checksum"
    return None


def check_here(folder: Location, files: list[StateFile]) -> list[str | None]:
    """Checks the files in this process, a few in parallel."""
    threads = ThreadPoolExecutor(_CHECKSUM_THREADS)
    try:
        return list(threads.map(partial(damage, folder), files))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for the rest
