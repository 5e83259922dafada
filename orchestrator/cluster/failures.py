"""What ended an attempt. The peers of a failed rank report only a broken connection, so all ranks are heard.

An error is classed by its type. Its message counts only where torch has one type for several causes: CUDA's errors,
NCCL's, and the plain `RuntimeError` of gloo, cuBLAS and the CPU's allocator.
"""

import errno
import re
from collections.abc import Iterable
from enum import IntEnum

from orchestrator.spec.errors import JobError, OrchestratorError
from orchestrator.spec.events import Event
from orchestrator.storage.retry import StorageAwayError, describe, remedy_for

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc|_STATUS_ALLOC_FAILED|MemoryError"
    r"|Failed to (CUDA )?(calloc|malloc|host alloc)"
    r"|could not create a primitive$",  # oneDNN has no room for its code; an unsupported one lacks a descriptor
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed out waiting|collective operation timeout|wait timeout", re.IGNORECASE)
_BROKEN = re.compile(r"connection (closed|reset)|broken pipe|gloo/transport|Gloo connectFullMesh", re.IGNORECASE)
_WRONG_SETUP = re.compile(
    r"ncclInvalid(Usage|Argument)|no socket interface found|driver version is insufficient|shared memory segment"
)
_FAULTY_GPU = re.compile(r"uncorrectable (ECC|NVLink) error|busy or unavailable")


class Cause(IntEnum):
    """When ranks disagree, the first in this order explains the others."""

    REFUSED = 0
    """One of our own errors, whose message says it all."""
    MEMORY = 1
    KILLED = 2
    """It outranks a crash, as survivors fail in many ways. A real bug shows again in the next attempt."""
    CRASH = 3
    FAULT = 4
    """Storage or a GPU failed, and may work again."""
    STUCK = 5
    DISCONNECTED = 6


class Failure(Event, arbitrary_types_allowed=True):
    cause: Cause
    message: str
    error: OrchestratorError | None = None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, PermissionError):
            place = error.filename or "storage"
            error = JobError(f"worker {rank} cannot use {place}: {describe(error)}. {remedy_for(error)}.")
        if isinstance(error, OrchestratorError):
            return cls(cause=Cause.REFUSED, message=str(error), error=type(error)(str(error)))  # without its frames
        cause, detail = _cause_of(error), _telling_line(error)
        what = {
            Cause.MEMORY: "ran out of memory",
            Cause.STUCK: "waited in vain for the others",
            Cause.DISCONNECTED: f"lost its connection to the others ({detail})",
        }.get(cause, f"failed with {type(error).__name__}: {detail}")
        return cls(cause=cause, message=f"worker {rank} {what}")


def _cause_of(error: BaseException) -> Cause:
    import torch

    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Cause.MEMORY
    if isinstance(error, OSError):
        if error.errno == errno.ENOMEM:
            return Cause.MEMORY
        return Cause.FAULT if isinstance(error, StorageAwayError | ConnectionError) else Cause.CRASH
    if not isinstance(error, RuntimeError):
        return Cause.CRASH
    text = str(error)
    if _OUT_OF_MEMORY.search(text):
        return Cause.MEMORY
    if _FAULTY_GPU.search(text):
        return Cause.FAULT
    if _TIMED_OUT.search(text):
        return Cause.STUCK
    if isinstance(error, torch.distributed.DistError):
        return Cause.CRASH if _WRONG_SETUP.search(text) else Cause.DISCONNECTED
    return Cause.DISCONNECTED if _BROKEN.search(text) else Cause.CRASH


def _telling_line(error: BaseException) -> str:
    """Returns the first line, or what NCCL said last: torch puts that at the end, below lines that are always alike."""
    text = str(error)
    if isinstance(error, OSError) and not error.filename:
        text = describe(error)
    lines = (text.partition("Last error:")[2].strip() or text.strip()).splitlines()
    return lines[0][:300] if lines else ""


def root_cause(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.cause)
