"""A rank's share of a checkpoint: state by parameter name, so that any plan can read what any other wrote."""

import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any

import torch
from transformers import PreTrainedModel

from orchestrator.engine.backends.base import STATE_MARK, Backend, StateSlice
from orchestrator.engine.ranks import Ranks
from orchestrator.models.tensor_files import LazyTensor, TensorFile, safetensors_blocks
from orchestrator.models.towers import names_in_published_class
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError, RunError
from orchestrator.spec.events import Listener, Progress, ShareWritten, StateFile
from orchestrator.storage.checkpoints import Checkpoint, Checkpoints, Manifest, sha256_of
from orchestrator.storage.location import Location
from orchestrator.storage.retry import describe, with_retries
from orchestrator.storage.transfer import blocks_of

Extents = dict[str, tuple[int, int]]
"""The start and length of each slice in a file, by its name."""

FILE_BYTES = 10**9
"""S3 takes no file over 105 GB from Arrow. Small files also cost little to upload again, and verify side by side."""


class ShareWriter:
    """Training waits only while the state streams into the page cache of a local file, which takes no copy in RAM.

    Checksums, the wait for the disk and any upload go on in the background.
    """

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks, emit: Listener) -> None:
        self._checkpoints = checkpoints
        self._ranks = ranks
        self._emit = emit
        self._background = ThreadPoolExecutor(1)
        self._previous: Future[Any] = self._background.submit(lambda: None)  # starts the thread before a memory cap

    def write(self, backend: Backend, progress: Progress) -> Future[ShareWritten]:
        started = time.perf_counter()
        self._previous.result()
        folder = self._checkpoints.folder(progress.step)
        spool = _LocalSpool(folder) if folder.is_local else _UploadSpool(folder)
        error = None
        try:
            self._spool(backend, spool)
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
        self._previous = self._background.submit(self._finish, share, spool)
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

    def _spool(self, backend: Backend, spool: "_Spool") -> None:
        attempt = uuid.uuid4().hex[:8]  # a worker that outlived its attempt cannot overwrite these files
        files = (slices for group in backend.state() for slices in _in_files(group))
        for number, slices in enumerate(files):
            tensors = {
                f"{part.name}/{key}": LazyTensor.of(tensor) for part in slices for key, tensor in part.tensors.items()
            }
            extents = {part.name: (part.start, part.length) for part in slices}
            spool.add(f"rank-{self._ranks.rank}-part-{number}-{attempt}.safetensors", tensors, extents)

    def _finish(self, share: ShareWritten, spool: "_Spool") -> ShareWritten:
        with closing(spool):
            try:
                if not share.error:
                    share = share.model_copy(update={"files": spool.store()})
            except OSError as failure:
                share = share.model_copy(update={"error": describe(failure)})
        self._emit(share)
        return share


def _in_files(group: list[StateSlice]) -> Iterator[list[StateSlice]]:
    """Cuts a group into files of at most `FILE_BYTES` of tensors. A file may end inside a parameter."""
    slices: list[StateSlice] = []
    free_bytes = FILE_BYTES
    for part in group:
        element_bytes = sum(tensor.itemsize for tensor in part.tensors.values())
        done = 0
        while done < part.length:
            if free_bytes < element_bytes:
                yield slices
                slices = []
                free_bytes = FILE_BYTES
            length = min(part.length - done, free_bytes // element_bytes)
            tensors = {key: tensor[done : done + length] for key, tensor in part.tensors.items()}
            slices.append(StateSlice(part.name, part.start + done, tensors))
            done += length
            free_bytes -= length * element_bytes
    if slices:
        yield slices


class _LocalSpool:
    """On a local or network disk, files are written in their place."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._extents: dict[str, Extents] = {}

    def add(self, name: str, tensors: dict[str, LazyTensor], extents: Extents) -> None:
        self._folder.local_path.mkdir(parents=True, exist_ok=True)
        with (self._folder / name).local_path.open("wb") as file:
            file.writelines(safetensors_blocks(tensors))
        self._extents[name] = extents

    def store(self) -> list[StateFile]:
        files = []
        for name, extents in self._extents.items():
            file = self._folder / name
            with file.local_path.open("rb") as written:
                os.fsync(written.fileno())
            size = file.local_path.stat().st_size
            files.append(StateFile(name=name, size=size, sha256=sha256_of(file.blocks()), slices=extents))
        return files

    def close(self) -> None:
        """The driver removes a checkpoint that is not committed."""


class _UploadSpool:
    """Files wait for their upload end to end in a temporary file. It has no name, so even a kill frees its space."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._waiting: list[tuple[str, range, Extents]] = []

    def add(self, name: str, tensors: dict[str, LazyTensor], extents: Extents) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (it is closed after the upload)
            start = self._file.tell()
            self._file.writelines(safetensors_blocks(tensors))
            self._file.flush()
        except OSError as error:
            where = f"in {tempfile.gettempdir()}, where it waits for its upload; TMPDIR sets that folder"
            raise OSError(error.errno, f"{describe(error)} {where}") from error
        self._waiting.append((name, range(start, self._file.tell()), extents))

    def store(self) -> list[StateFile]:
        files = []
        for name, span, extents in self._waiting:
            assert self._file
            blocks = partial(blocks_of, self._file, span.start, span.stop)
            (self._folder / name).write_blocks(blocks)
            files.append(StateFile(name=name, size=len(span), sha256=sha256_of(blocks()), slices=extents))
        return files

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # a full disk refuses the buffer's last bytes again
                self._file.close()


_Spool = _LocalSpool | _UploadSpool


def restore(backend: Backend, checkpoint: Checkpoint) -> Progress:
    """Loads weights and optimizer state. Each rank reads only the slices that it holds."""
    manifest = checkpoint.manifest
    stored_names = _stored_names(checkpoint, backend.network.model)
    if backend.optimizer.lacks_state():
        raise RunError("cannot resume: the model's loss is not finite even before the checkpoint is loaded.")
    for group in backend.state(to_overwrite=True):
        parts = [_under_stored_name(part, stored_names) for part in group]
        for file in manifest.files:
            overlaps = [part for part in parts if _overlap(part, file)]
            if overlaps:
                with_retries(partial(_read, checkpoint.folder, file, overlaps))
    backend.optimizer.set_updates(manifest.progress.updates)
    return manifest.progress.model_copy()


def stored_weights(checkpoint: Checkpoint, skeleton: PreTrainedModel) -> dict[str, Reader]:
    """Gives the weights that were trained, each read whole when it is asked for."""
    shapes = {name: weight.shape for name, weight in skeleton.named_parameters() if weight.requires_grad}
    stored_names = _stored_names(checkpoint, skeleton)

    def read(name: str) -> torch.Tensor:
        whole = StateSlice(stored_names[name], 0, {"weight": torch.empty(shapes[name].numel())})
        for file in checkpoint.manifest.files:
            if whole.name in file.slices:
                with_retries(partial(_read, checkpoint.folder, file, [whole]))
        return whole.tensors["weight"].view(shapes[name])

    return {name: partial(read, name) for name in shapes}


def _stored_names(checkpoint: Checkpoint, model: PreTrainedModel) -> dict[str, str]:
    """Maps each trained weight's name to the checkpoint's. 0.1.0 built some multimodal models as a text-only class."""
    stored = {name.partition(STATE_MARK)[0] for file in checkpoint.manifest.files for name in file.slices}
    stored_names = {own: name for name, own in names_in_published_class(model, stored).items()}
    if stored_names.keys() != {name for name, weight in model.named_parameters() if weight.requires_grad}:
        raise JobError(f"{checkpoint.folder} holds other weights than this model trains. Use that run's model.")
    return stored_names


def _under_stored_name(part: StateSlice, stored_names: dict[str, str]) -> StateSlice:
    weight, mark, state = part.name.partition(STATE_MARK)
    return part._replace(name=stored_names[weight] + mark + state)


def _overlap(part: StateSlice, file: StateFile) -> range:
    start, length = file.slices.get(part.name, (0, 0))
    return range(max(start, part.start), min(start + length, part.start + part.length))


def _read(folder: Location, file: StateFile, parts: list[StateSlice]) -> None:
    with closing(TensorFile(folder / file.name)) as stored:
        for part in parts:
            shared = _overlap(part, file)
            first_stored = shared.start - file.slices[part.name][0]
            for key, tensor in part.tensors.items():
                destination = tensor[shared.start - part.start : shared.stop - part.start]
                stored.read_into(destination, f"{part.name}/{key}", first_stored)
