"""Keeping the libraries' output off the screen and in the log."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from orchestrator.spec.events import LibraryLog, Listener, Notice

_LOGGERS = ("ray", "ray.train", "ray.tune", "optuna", "transformers", "huggingface_hub")


class _Stream(io.TextIOBase):
    def __init__(self, emit: Listener) -> None:
        self._emit = emit

    def write(self, text: str) -> int:
        if text.strip():
            self._emit(LibraryLog(text=text.rstrip()))
        return len(text)


@contextmanager
def logging_to(emit: Listener) -> Iterator[None]:
    """Catches what libraries that are already imported log or warn of, and what DeepSpeed will."""
    stream = _Stream(emit)

    def divert(record: logging.LogRecord) -> bool:
        stream.write(record.getMessage())
        return False

    def tell(record: logging.LogRecord) -> bool:
        emit(Notice(message=record.getMessage(), warning=True))
        return False

    with ExitStack() as stack:
        waits = logging.getLogger("orchestrator.spec.hub")  # it is called from places that have no listener
        stack.callback(setattr, waits, "filters", waits.filters)
        waits.filters = [tell]
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, category, *_, **__: print(f"{category.__name__}: {message}", file=stream)
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = [logging.StreamHandler(stream)]
        logging.getLogger("DeepSpeed").addFilter(divert)
        stack.callback(logging.getLogger("DeepSpeed").removeFilter, divert)
        yield


@contextmanager
def printing_to(emit: Listener) -> Iterator[None]:
    """Catches `print` as well, which Ray uses for news of its workers."""
    stream = _Stream(emit)
    with redirect_stdout(stream), redirect_stderr(stream), logging_to(emit):
        yield
