"""Finding a model's weight files, and reading single tensors from them."""

import json
import struct
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile, is_zipfile

import torch
from safetensors import SafetensorError, safe_open

from orchestrator.models.config import explained
from orchestrator.spec.errors import JobError
from orchestrator.spec.hub import find_file, waits_for_the_hub
from orchestrator.spec.model import ModelSpec

Reader = Callable[[], torch.Tensor]

_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the record's name and of its extra field


@waits_for_the_hub
def fetch_weight_files(spec: ModelSpec) -> list[Path]:
    """Their local paths. Files on the hub are downloaded unless this node has them."""
    with explained("model.path", spec.path):
        for name in _SINGLE_FILES:
            if single := find_file(spec.path, name, spec.revision):
                return [single]
            if index := find_file(spec.path, f"{name}.index.json", spec.revision):
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                return [_shard(spec, shard) for shard in sorted(shards)]
    raise JobError(
        f"model.path: {spec.path} has no weights ({' or '.join(_SINGLE_FILES)}) that can be reached. "
        "To train from its config alone, set model.init: random."
    )


def _shard(spec: ModelSpec, name: str) -> Path:
    if (file := find_file(spec.path, name, spec.revision)) is None:
        raise JobError(f"model.path: {spec.path} lacks {name}, which its index lists. Download or save it again.")
    return file


@waits_for_the_hub
def generation_settings(spec: ModelSpec) -> dict[str, Any]:
    with explained("model.path", spec.path):
        source = find_file(spec.path, "generation_config.json", spec.revision)
        return json.loads(source.read_bytes()) if source else {}


def stored_tensors(path: Path, key: str = "model.path") -> dict[str, Reader]:
    try:
        return _in_safetensors(path) if path.suffix == ".safetensors" else _in_torch_file(path)
    except (SafetensorError, UnpicklingError, BadZipFile, RuntimeError, EOFError, TypeError) as error:
        raise JobError(
            f"{key}: {path} is damaged, or holds more than tensors ({str(error).partition(chr(10))[0]}). "
            "Download or save it again."
        ) from None


def _in_safetensors(path: Path) -> dict[str, Reader]:
    # Not memory-mapped: pages that were read would count as this process's memory until the file is closed.
    file = safe_open(path, framework="pt", backend="pread")
    return {name: partial(file.get_tensor, name) for name in file.offset_keys()}


def _in_torch_file(path: Path) -> dict[str, Reader]:
    """Reads each tensor from its place in the archive. Linux refuses torch's `mmap` of a file larger than RAM."""
    if records := _plain_records(path):
        outlines = _load(path, "meta")
        starts = {name: getattr(it.untyped_storage(), "_checkpoint_offset", -1) for name, it in outlines.items()}
        # torch works the places out as if it had written the archive, which another tool may have packed anew.
        if all(records.get(starts[name]) == it.untyped_storage().nbytes() for name, it in outlines.items()):
            return {name: partial(_read, path, starts[name], outline) for name, outline in outlines.items()}
    return {name: tensor.detach().clone for name, tensor in _load(path, "cpu").items()}  # it can only be read whole


def _load(path: Path, device: str) -> dict[str, torch.Tensor]:
    content = torch.load(path, map_location=device, weights_only=True)
    if not (isinstance(content, dict) and all(isinstance(value, torch.Tensor) for value in content.values())):
        raise TypeError("it is no mapping of names to tensors")
    return {str(name): value for name, value in content.items()}


def _plain_records(path: Path) -> dict[int, int]:
    """Maps where each uncompressed record's bytes begin to their number. The format of before 2020 has no records."""
    if not is_zipfile(path):
        return {}
    records: dict[int, int] = {}
    with ZipFile(path) as archive, path.open("rb") as file:
        for record in archive.infolist():
            if record.filename.endswith("/byteorder") and archive.read(record).decode() != sys.byteorder:
                return {}
            if record.compress_type == ZIP_STORED:
                file.seek(record.header_offset)
                name_bytes, extra_bytes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                records[file.tell() + name_bytes + extra_bytes] = record.file_size
    return records


def _read(path: Path, storage_start: int, outline: torch.Tensor) -> torch.Tensor:
    """`outline` is the tensor without its values. It may be a view of a part of its storage."""
    if not outline.numel():
        return torch.empty(outline.shape, dtype=outline.dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(outline.shape, outline.stride(), strict=True))
    flat = torch.empty(span, dtype=outline.dtype)
    with path.open("rb") as file:
        file.seek(storage_start + int(outline.storage_offset()) * outline.itemsize)
        file.readinto(flat.view(torch.uint8).numpy().data)
    return flat.as_strided(outline.shape, outline.stride()).contiguous()
