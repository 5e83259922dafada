"""Paths and URIs in a job: making them absolute, joining them, and refusing those that will not last."""

import os
import re
from pathlib import Path
from typing import Any

from orchestrator.spec.credentials import refuse_credentials
from orchestrator.spec.errors import JobError

SENT_FOLDER = "_sent_with_the_job"
"""In a submitted job's working directory. Below it, each file has the path that it has on the user's machine."""

_SENT_PREFIX = re.compile(rf"(?<![^\s'\"(])/[^\s'\"]*/{SENT_FOLDER}(?=/)")
_RAYS_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"


def is_uri(location: str) -> bool:
    return "://" in location


def refuse_if_vanishing(location: str, key: str) -> None:
    if _RAYS_WORKING_DIRECTORY in location:
        raise JobError(
            f"{key}: {location} is in Ray's copy of the working directory, which is deleted after the job. Give a "
            "URI such as s3://bucket/runs/first, or an absolute path on storage that all nodes share."
        )


def with_users_paths(text: str) -> str:
    """Names the files that were sent with a job as the user's machine does."""
    if SENT_FOLDER not in text:
        return text
    return _SENT_PREFIX.sub("", text)


def anchor(location: Any, base: Path) -> Any:
    """Makes `location` absolute under `base`. URIs stay, and so do other types, for validation to name."""
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if isinstance(location, str):
        refuse_credentials(location)
    if not isinstance(location, str) or not location.strip() or is_uri(location):
        return location
    return os.path.normpath(base / os.path.expanduser(location))  # noqa: PTH111 (Path's raises for unknown users)


def anchor_unless_hub_id(location: Any, base: Path) -> Any:
    """Like `anchor`, but a name that is not on disk and does not start like a path stays a hub id."""
    anchored = anchor(location, base)
    if isinstance(location, str) and not location.startswith((".", "~")) and not os.path.exists(anchored):  # noqa: PTH110
        return location
    return anchored


def joined(folder: str, name: str) -> str:
    """Adds a name to a path or a URI, whose options stay at its end."""
    address, options = without_options(folder)
    return f"{address.rstrip('/')}/{name}{options}"


def without_options(location: str) -> tuple[str, str]:
    """Splits a URI into its address and its options, which keep their question mark."""
    if not is_uri(location):
        return location, ""
    address, mark, options = location.partition("?")
    return address, mark + options
