"""The files that a path, glob, folder or URI stands for."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from pyarrow import fs

from orchestrator.data.rows import printable
from orchestrator.spec.errors import DataError, did_you_mean
from orchestrator.spec.sources import COMPRESSIONS, FORMATS, Format

_WILDCARD = re.compile(r"[*?\[]")
_DESCRIPTIONS = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?")
_TRAIN_NAME = re.compile(r"(?i)(?<![a-z])train(ing)?(?![a-z])")
_EVAL_NAME = re.compile(r"(?i)(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


class Listing(NamedTuple):
    files: list[fs.FileInfo]
    format: Format
    passed_over: list[str]
    """Names of the other files in a folder."""


def format_of(path: str) -> Format | None:
    name = PurePosixPath(path.lower())
    if name.suffix in COMPRESSIONS:
        name = name.with_suffix("")
    return FORMATS.get(name.suffix)


def compression_of(path: str) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(path.lower()).suffix)


def list_files(filesystem: fs.FileSystem, path: str, given_format: Format | None, shown_as: str) -> Listing:
    info = filesystem.get_file_info(path)
    passed_over = []
    if info.type == fs.FileType.Directory:
        everything = _matching(filesystem, path, "**")
        files = [file for file in everything if _is_data(file, given_format)]
        passed_over = [file.base_name for file in everything if not _is_data(file, given_format)]
        _refuse_mixed_splits(files, path, shown_as)
    elif info.type == fs.FileType.File:
        files = [info]
    elif info.type == fs.FileType.Unknown:
        raise DataError(f"{shown_as} is a pipe or a device, which can be read only once. Save it to a file.")
    elif _WILDCARD.search(path):
        base = _folder_above_wildcards(filesystem, path)
        files = _matching(filesystem, base, path[len(base) :].lstrip("/"))
    else:
        raise DataError(f"there is no file or folder {shown_as}. {_nearest_neighbour(filesystem, path)}")
    if not files:
        raise DataError(f"{shown_as} has no data files ({', '.join(FORMATS)}). Check the path.")
    return Listing(files, given_format or _common_format(files, shown_as), passed_over)


def _is_data(file: fs.FileInfo, given_format: Format | None) -> bool:
    return bool(given_format or format_of(file.path)) and not _DESCRIPTIONS.fullmatch(file.base_name)


def _folder_above_wildcards(filesystem: fs.FileSystem, pattern: str) -> str:
    """Returns the deepest folder of the pattern that is meant literally. Its own name may hold brackets."""
    for parent in map(str, PurePosixPath(pattern).parents):
        if not _WILDCARD.search(parent) or filesystem.get_file_info(parent).type == fs.FileType.Directory:
            return parent
    return ""


def _matching(filesystem: fs.FileSystem, base: str, pattern: str) -> list[fs.FileInfo]:
    """Lists the files in the order of their paths, without hidden ones or markers such as Spark's _SUCCESS."""
    from fsspec.utils import glob_translate

    wanted = re.compile(glob_translate(pattern))
    selector = fs.FileSelector(base, allow_not_found=True, recursive="/" in pattern or "**" in pattern)
    named = {os.path.relpath(file.path, base): file for file in filesystem.get_file_info(selector) if file.is_file}
    return [named[name] for name in sorted(named) if wanted.match(name) and not re.search(r"(^|/)\.|_SUCCESS$", name)]


def _common_format(files: list[fs.FileInfo], shown_as: str) -> Format:
    example_of = {format_of(file.path): printable(file.base_name) for file in files}
    if None in example_of:
        raise DataError(
            f"{shown_as}: the extension of {example_of[None]} is none of {', '.join(FORMATS)}. Unpack archives and "
            "save spreadsheets as CSV; or name the format, as in {path: ..., format: text}."
        )
    if len(example_of) > 1:
        raise DataError(
            f"{shown_as} has files of several formats ({', '.join(example_of.values())}). "
            "Pick the data with a glob such as *.jsonl, or give a list of sources."
        )
    return next(filter(None, example_of))


def _refuse_mixed_splits(files: list[fs.FileInfo], folder: str, shown_as: str) -> None:
    names = [os.path.relpath(file.path, folder) for file in files]
    for_training = [name for name in names if _TRAIN_NAME.search(name)]
    for_evaluation = [name for name in names if _EVAL_NAME.search(name) and not _TRAIN_NAME.search(name)]
    if for_training and for_evaluation:
        raise DataError(
            f"{shown_as} holds both {printable(for_training[0])} and {printable(for_evaluation[0])}. "
            "Pick one part with a glob such as train*, or all files with **."
        )


def _nearest_neighbour(filesystem: fs.FileSystem, path: str) -> str:
    folder, _, name = path.rpartition("/")
    if not isinstance(filesystem, fs.LocalFileSystem) or not os.access(f"{folder}/", os.R_OK):
        return "Check the path."
    advice = did_you_mean(name, os.listdir(f"{folder}/"))  # noqa: PTH208
    return printable(advice) if advice.endswith("?") else "Check the path."
