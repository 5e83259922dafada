"""A rank's share of a checkpoint: state by parameter name, so that any plan can read what any other wrote."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator.engine.backends.base import MOMENT_MARK, Backend, StateSlice
from orchestrator.engine.optimizer import set_updates
from orchestrator.engine.ranks import Ranks
from orchestrator.models.tensor_files import LazyTensor, TensorFile, safetensors_blocks
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError, RunError
from orchestrator.spec.events import Listener, Progress, ShareWritten, StateFile
from orchestrator.storage.checkpoints import Checkpoint, Checkpoints, Manifest, sha256_of
from orchestrator.storage.location import Location
from orchestrator.storage.retry import describe, patiently

Extents = dict[str, tuple[int, int]]


class ShareWriter:
    """Training waits only while the state streams into the page cache of a local file, which takes no copy in RAM.

    Checksums, the wait for the disk and any upload go on in the background.
    """

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks, emit: Listener) -> None:
        self._checkpoints, self._ranks, self._emit = checkpoints, ranks, emit
        self._background = ThreadPoolExecutor(1)
        self._previous: Future[Any] = self._background.submit(lambda: None)  # starts the thread before a memory cap

    def write(self, backend: Backend, progress: Progress) -> Future[ShareWritten]:
        started = time.perf_counter()
        self._previous.result()
        folder = self._checkpoints.folder(progress.step)
        spool = folder.local_path if folder.is_local else Path(tempfile.gettempdir(), f"share-{uuid.uuid4().hex}")
        files, error = {}, None
        try:
            files = self._spool(backend, spool)
        except OSError as failure:
            error = describe(failure)
        share = ShareWritten(
            progress=progress.model_copy(),
            rank=self._ranks.rank,
            ranks=self._ranks.size,
            files=[],
            stalled_seconds=time.perf_counter() - started,
            error=error,
        )
        self._previous = self._background.submit(self._finish, share, files, spool, folder)
        return self._previous

    def checkpoint_of(self, writing: Future[ShareWritten]) -> Checkpoint | None:
        """Waits for every rank's share, so all ranks call it. Gives None if one of them could not be written."""
        shares = self._ranks.gather_objects(writing.result())
        if any(share.error for share in shares):
            return None
        manifest = Manifest(progress=shares[0].progress, files=[file for share in shares for file in share.files])
        return Checkpoint(self._checkpoints.folder(manifest.progress.step), manifest)

    def close(self) -> None:
        self._background.shutdown()
        self._previous.result()

    def _spool(self, backend: Backend, spool: Path) -> dict[str, Extents]:
        spool.mkdir(parents=True, exist_ok=True)
        files, attempt = {}, uuid.uuid4().hex[:8]  # a worker that outlived its attempt cannot overwrite these
        for number, group in enumerate(backend.state()):
            slices = [part for part in group if part.length]
            name = f"rank-{self._ranks.rank}-part-{number}-{attempt}.safetensors"
            files[name] = {part.name: (part.start, part.length) for part in slices}
            tensors = {f"{p.name}/{kind}": LazyTensor.of(tensor) for p in slices for kind, tensor in p.tensors.items()}
            with (spool / name).open("wb") as file:
                file.writelines(safetensors_blocks(tensors))
        return files

    def _finish(self, share: ShareWritten, files: dict[str, Extents], spool: Path, folder: Location) -> ShareWritten:
        outcome: dict[str, object]
        try:
            outcome = {"files": [_store(spool / name, slices, folder) for name, slices in files.items()]}
        except OSError as failure:
            outcome = {"error": describe(failure)}
        if not folder.is_local:
            shutil.rmtree(spool, ignore_errors=True)
        self._emit(written := share.model_copy(update=outcome))
        return written


def _store(path: Path, slices: Extents, folder: Location) -> StateFile:
    spooled = Location(str(path))
    if folder.is_local:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    else:
        patiently(partial((folder / path.name).copy_from, spooled))
    return StateFile(name=path.name, size=path.stat().st_size, sha256=sha256_of(spooled.blocks()), slices=slices)


def restore(backend: Backend, checkpoint: Checkpoint) -> Progress:
    """Each rank reads only the stretches that it holds."""
    manifest = checkpoint.manifest
    _require_weights(checkpoint, backend.network.trainable())
    if not backend.optimizer.state:
        raise RunError("cannot resume: the model's loss is not finite even before the checkpoint is loaded.")
    for group in backend.state(to_overwrite=True):
        for file in manifest.files:
            if overlaps := [part for part in group if _overlap(part, file)]:
                patiently(partial(_read, checkpoint.folder, file, overlaps))
    set_updates(backend.optimizer, manifest.progress.updates)
    return manifest.progress.model_copy()


def stored_weights(checkpoint: Checkpoint, skeleton: nn.Module) -> dict[str, Reader]:
    """The weights that were trained, each read whole when it is asked for."""
    shapes = {name: weight.shape for name, weight in skeleton.named_parameters() if weight.requires_grad}
    _require_weights(checkpoint, shapes)

    def read(name: str) -> torch.Tensor:
        whole = StateSlice(name, 0, {"weight": torch.empty(shapes[name].numel())})
        for file in checkpoint.manifest.files:
            if name in file.slices:
                patiently(partial(_read, checkpoint.folder, file, [whole]))
        return whole.tensors["weight"].view(shapes[name])

    return {name: partial(read, name) for name in shapes}


def _require_weights(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    if {name.partition(MOMENT_MARK)[0] for file in checkpoint.manifest.files for name in file.slices} != set(names):
        raise JobError(f"{checkpoint.folder} holds other weights than this model trains. Use that run's model.")


def _overlap(part: StateSlice, file: StateFile) -> range:
    start, length = file.slices.get(part.name, (0, 0))
    return range(max(start, part.start), min(start + length, part.start + part.length))


def _read(folder: Location, file: StateFile, parts: list[StateSlice]) -> None:
    with closing(TensorFile(folder / file.name)) as stored:
        for part in parts:
            shared = _overlap(part, file)
            for kind, tensor in part.tensors.items():
                destination = tensor[shared.start - part.start : shared.stop - part.start]
                stored.read_into(destination, f"{part.name}/{kind}", shared.start - file.slices[part.name][0])
