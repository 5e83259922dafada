"""Measuring and capping a worker's memory: on a GPU what torch reserves, on the CPU the RAM beyond the idle process."""

import ctypes
import gc
import os
import re
import resource
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyarrow
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orchestrator.models.kernels.products import CACHE_CAPACITY
from orchestrator.spec.plan import Plan

# glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_PERTURB = -6
_USUAL_MMAP_MAX = 65536
_CACHED_STACKS = 4
_KERNEL_CACHES = (CACHE_CAPACITY, "LRU_CACHE_CAPACITY")
_SHAPES_OF_A_PASS = 48


class MemoryMeter:
    """Follows the peak of this worker's memory, from the moment that it is made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            torch.cuda.init()
        else:
            _settle_idle_process()
            ctypes.CDLL(None).malloc_trim(0)  # else what this process freed earlier would be used again unseen
            self._idle = _process_bytes()["RssAnon"]
        self._forget_peak()

    def restart(self) -> None:
        """Forgets the peak. What was freed goes back to the system, so that it is not measured again."""
        gc.collect()
        if self._device.type == "cpu":
            ctypes.CDLL(None).malloc_trim(0)
        self._forget_peak()

    def _forget_peak(self) -> None:
        self._peak = 0
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark

    def peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_reserved(self._device)
        # Pages of libraries and of mapped data belong to the page cache, and do not count against a cap.
        now = _process_bytes()
        self._peak = max(self._peak, now["VmHWM"] - now["RssFile"] - now["RssShmem"] - self._idle)
        return self._peak


def return_freed_tensors(device: torch.device, at_once: bool) -> None:
    """Sets whether malloc gives freed tensors back to the system.

    Kept in the heap they are quicker to get again, but its gaps undo what sharding and gradient checkpointing save.
    """
    if device.type == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**14 if at_once else 2**25)  # the second is where glibc's own would end up
        libc.mallopt(_M_TRIM_THRESHOLD, 2**17 if at_once else 2**26)
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def configure_malloc(device: torch.device, plan: Plan, is_capped: bool) -> None:
    """A page that goes back to the system costs a fault at its next use, so a plan with memory to spare keeps it."""
    if device.type == "cpu":  # each micro-batch has new shapes, and the code for one takes over half a MiB
        for variable in _KERNEL_CACHES:
            os.environ.setdefault(variable, str(_SHAPES_OF_A_PASS))
    at_once = is_capped or plan.trades_speed_for_memory
    return_freed_tensors(device, at_once)
    if device.type == "cpu" and not at_once and plan.keep_gathered and plan.workers > 1:
        # Every step frees and gathers all the weights, so even the largest blocks stay.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def memory_cap(device: torch.device, limit: int | None, exact: bool = True) -> Iterator[None]:
    """Inside, an allocation past `limit` fails with an error that can be caught.

    On the CPU, a cap that is not `exact` counts freed blocks too, and leaves the allocator at its full speed.
    """
    if limit is None:
        yield
    elif device.type == "cuda":
        with _gpu_cap(device, limit):
            yield
    else:
        with _cpu_cap(limit, exact):
            yield


@contextmanager
def _gpu_cap(device: torch.device, limit: int) -> Iterator[None]:
    _, total = torch.cuda.mem_get_info(device)
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.empty_cache()  # the cap is checked only when torch reserves more
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


@contextmanager
def _cpu_cap(limit: int, exact: bool) -> Iterator[None]:
    libc = ctypes.CDLL(None)
    if exact:
        return_freed_tensors(torch.device("cpu"), at_once=True)  # else they count against the cap
        libc.mallopt(_M_PERTURB, 0xFF)  # zeroes new blocks: the cap counts them at once, the meter only once written
        # Else the code that oneDNN compiles for each shape of matrix is kept.
        os.environ.update(zip(_KERNEL_CACHES, ("0", "1"), strict=True))
    _settle_idle_process()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = _process_bytes()["VmData"] + limit
    if soft != resource.RLIM_INFINITY:
        wanted = min(wanted, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        libc.mallopt(_M_PERTURB, 0)


@cache
def _settle_idle_process() -> None:
    """Thread pools, their buffers, and the code that torch imports on first use belong to the idle process."""
    # The matrix library keeps a buffer for each thread, and one more whenever a product needs a larger one than it has.
    # A product of this size needs the largest.
    functional.linear(torch.ones(min(512 * torch.get_num_threads(), 4096), 512), torch.ones(8192, 512))
    with torch.enable_grad():
        # With AVX-512, few rows get buffers of their own.
        weight = torch.ones(8192, 512, requires_grad=True)
        for rows in (256, 64):
            inputs = torch.ones(rows, 512, requires_grad=True)
            checkpoint(functional.linear, inputs, weight, use_reentrant=False).sum().backward()
        torch.optim.AdamW([weight], fused=True).step()
    pyarrow.allocate_buffer(1)  # its allocator begins by reserving a large arena
    # A new thread's stack would count against a cap, though it stays empty. glibc keeps these for the next threads.
    all_started = threading.Barrier(_CACHED_STACKS)
    with ThreadPoolExecutor(_CACHED_STACKS) as threads:
        for _ in range(_CACHED_STACKS):
            threads.submit(all_started.wait)


def _process_bytes() -> dict[str, int]:
    fields = re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {name: int(kibibytes) * 1024 for name, kibibytes in fields}
