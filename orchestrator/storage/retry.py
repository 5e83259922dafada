"""Retries storage that is briefly unavailable, and explains the errors that no retry can mend."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from orchestrator.spec.errors import JobError, RunError

Result = TypeVar("Result")

PAUSES = (0.5, 1, 2, 4, 8)

_PERMANENT = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG}
# Arrow gives these no errno, so only the client's name for the error tells them from an outage.
_REFUSED_BY_A_STORE = re.compile(
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|MISSING_AUTHENTICATION_TOKEN)"
    r"|google::cloud::Status\((PERMISSION_DENIED|UNAUTHENTICATED)"
)
_NO_BUCKET = re.compile(r"AWS Error NO_SUCH_BUCKET|Bucket '.*' not found")
_GOOGLE_STATUS = re.compile(r"google::cloud::Status\((.*?)(,? error_info=|\)\. Detail: |\)$)", re.DOTALL)


class StorageAwayError(OSError):
    """Every try has failed. Callers further out do not try again, so that waits do not multiply."""


def with_retries(action: Callable[[], Result]) -> Result:
    """Tries again after each of `PAUSES`. A refused permission or a missing file is raised at once."""
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except StorageAwayError:
            raise
        except OSError as error:
            if error.errno in _PERMANENT:
                raise
            if _REFUSED_BY_A_STORE.search(str(error)):
                raise PermissionError(errno.EACCES, describe(error)) from error
            if _NO_BUCKET.search(str(error)):
                raise FileNotFoundError(errno.ENOENT, describe(error)) from error
            pause = next(pauses, None)
            if pause is None:
                raise StorageAwayError(error.errno, describe(error), error.filename) from error
        time.sleep(pause)


def describe(error: OSError) -> str:
    """Returns the cause in one line, without pyarrow's wrapping."""
    text = error.strerror or str(error)
    from_google = _GOOGLE_STATUS.search(text)
    if from_google:
        return " ".join(from_google[1].split())
    return text.rpartition("Detail: ")[2].rstrip(". ")


def remedy_for(error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "Check your credentials, and that they may list, read, write and delete there"
    if isinstance(error, StorageAwayError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return "Check the address, the network and your credentials"
    return "Free some space or restore access"


@contextmanager
def explaining_storage(place: object) -> Iterator[None]:
    """Turns an OSError into a message that names the place and the remedy."""
    try:
        yield
    except OSError as error:
        kind = JobError if isinstance(error, PermissionError) else RunError
        raise kind(
            f"cannot use {error.filename or str(place).partition('?')[0]}: {describe(error)}. {remedy_for(error)}, "
            "then run the same command again; a run resumes from its last complete checkpoint."
        ) from error
