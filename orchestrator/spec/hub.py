"""Fetches files from the Hugging Face hub, and retries through outages. Its own client gives up after 23 s."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import httpx2
from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError, XetDownloadError
from huggingface_hub.file_download import REGEX_COMMIT_HASH

from orchestrator.spec.errors import RunError

if TYPE_CHECKING:
    from orchestrator.spec.model import ModelSpec

Result = TypeVar("Result")

WAIT_SECONDS = 600
PAUSE_SECONDS = 5
_TOO_MANY_REQUESTS = 429

_logger = logging.getLogger(__name__)


def find_file(path: str, name: str, revision: str | None = None) -> Path | None:
    """Returns a file of a folder or a repository, or None if it has none of that name.

    A hub that does not answer is an error. transformers would take it for a missing file, and go on without.
    """
    if Path(path).is_dir():
        file = Path(path, name)
        return file if file.is_file() else None
    is_pinned = revision is not None and REGEX_COMMIT_HASH.fullmatch(revision)
    if is_pinned and try_to_load_from_cache(path, name, revision=revision) is _CACHED_NO_EXIST:
        return None
    try:
        return Path(hf_hub_download(path, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError:
        if constants.is_offline_mode() or try_to_load_from_cache(path, name, revision=revision) is _CACHED_NO_EXIST:
            return None
        raise


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and its causes, as transformers wraps whatever went wrong in a plain `OSError`."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def overload_behind(error: BaseException) -> str | None:
    """Says what the hub answered, if that was no fault of the request."""
    for cause in causes_of(error):
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            if status == _TOO_MANY_REQUESTS:
                return "limits the rate of requests (429)"
            if status >= httpx2.codes.INTERNAL_SERVER_ERROR:
                return f"is in trouble ({status})"
            return None
    return None


def is_connection_lost(error: BaseException) -> bool:
    return any(isinstance(cause, httpx2.TransportError | XetDownloadError) for cause in causes_of(error))


def is_disk_full(error: BaseException) -> bool:
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "(os error 28)" in str(cause)  # Xet's words
        for cause in causes_of(error)
    )


def outlasting_the_hub(action: Callable[[], Result], was_reached: bool) -> Result:
    """Calls `action`, and retries while the hub is overloaded or away.

    A lost connection is retried only if the hub `was_reached`: otherwise there may be no network at all.
    """
    deadline = time.monotonic() + WAIT_SECONDS
    told = None
    while True:
        try:
            return action()
        except RunError:  # a call further in has waited already
            raise
        except Exception as error:
            if is_disk_full(error):
                raise RunError(
                    f"the disk is full, in Hugging Face's cache {constants.HF_HUB_CACHE}. Free some space, or set "
                    "HF_HOME to a larger disk."
                ) from None
            trouble = overload_behind(error)
            if trouble is None and not (was_reached and is_connection_lost(error)):
                raise
        trouble = trouble or "cannot be reached"
        if time.monotonic() >= deadline:
            raise RunError(
                f"the Hugging Face hub {trouble}, and has for {WAIT_SECONDS // 60} minutes. Run the same command again "
                "later. HF_TOKEN raises the limit on requests, and HF_HUB_OFFLINE=1 uses only the files in the cache."
            )
        if trouble != told:
            _logger.warning("The Hugging Face hub %s. Waiting up to %d minutes for it.", trouble, WAIT_SECONDS // 60)
            told = trouble
        time.sleep(PAUSE_SECONDS)


def waits_for_the_hub(function: Callable[["ModelSpec"], Result]) -> Callable[["ModelSpec"], Result]:
    """Adds retries to a function that loads part of a model. A pinned revision shows that the hub was reached."""

    @wraps(function)
    def retrying(spec: "ModelSpec") -> Result:
        return outlasting_the_hub(partial(function, spec), was_reached=spec.revision is not None)

    return retrying
