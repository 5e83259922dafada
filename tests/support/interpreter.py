"""Running tests under Triton's interpreter, which has to be chosen before Triton is imported."""

import functools
import gc
import importlib
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch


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


def let_kernels_take_floats():
    """The interpreter hands a kernel its float arguments as Python's, where the compiler makes tensors."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    convert = getattr(interpreter._implicit_cvt, "original", interpreter._implicit_cvt)

    def also_floats(argument):
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        return convert(argument)

    also_floats.original = convert
    interpreter._implicit_cvt = also_floats


def peak_bytes(compute):
    """Returns the most that torch holds at once while `compute` runs, beyond what it held before."""
    from torch.profiler import ProfilerActivity, profile
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def launch_and_let_go(*arguments, **options):
        """The interpreter leaves a kernel's tensors in reference cycles."""
        launch(*arguments, **options)
        gc.collect()

    gc.freeze()
    with (
        patch.object(GridExecutor, "__call__", launch_and_let_go),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
    ):
        compute()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
