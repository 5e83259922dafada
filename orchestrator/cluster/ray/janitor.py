"""Ends a private Ray and removes its folder when the driver is gone, however it went.

Ray's own processes die with a killed driver, but their children stay, waiting for them. This file runs as a script.
"""

import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, repeat

import psutil

_SECONDS_BETWEEN_LOOKS = chain(repeat(0.5, 20), repeat(5))  # looking is costly, and Ray starts in the first seconds


@contextmanager
def janitor(scratch: str) -> Iterator[None]:
    # Its standard input closes when this block is left, or this process dies.
    with subprocess.Popen([sys.executable, "-P", __file__, scratch], stdin=subprocess.PIPE, start_new_session=True):
        yield


def _clean_up_after_parent(scratch: str) -> None:
    itself = psutil.Process()
    driver = psutil.Process(itself.ppid())
    of_ray = set()
    while not select.select([sys.stdin], [], [], next(_SECONDS_BETWEEN_LOOKS))[0]:
        with suppress(psutil.Error):
            for child in driver.children():
                with suppress(psutil.Error):
                    if child != itself and scratch in " ".join(child.cmdline()):
                        of_ray |= {child, *child.children(recursive=True)}
    for process in of_ray:
        with suppress(psutil.Error):
            process.kill()
    with suppress(psutil.Error):
        psutil.wait_procs(of_ray, timeout=2)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_after_parent(sys.argv[1])
