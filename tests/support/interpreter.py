"""Running tests under Triton's interpreter, which has to be chosen before Triton is imported."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def interpreted(test):
    """The test runs in a process apart, which all such tests share. Its arguments must pickle."""

    @functools.wraps(test)
    def wrapper(**arguments):
        _pool().submit(_run, test.__module__, test.__name__, arguments).result()

    return wrapper


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_the_interpreter)


def _choose_the_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"


def _run(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
