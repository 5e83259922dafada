"""On a CPU with bf16 instructions, which these tests feign, importing bitsandbytes asks the hub for a kernel."""

import ctypes
import importlib
import sys
from types import SimpleNamespace

from orchestrator.models.bitsandbytes_import import import_bitsandbytes
from tests.support.ranks import on_ranks


def kernels_asked_for(_device, is_guarded):
    """Imports bitsandbytes in a process that has not done so yet."""
    load_library = ctypes.cdll.LoadLibrary

    def load_with_bf16(path):
        library = load_library(path)
        library.has_avx512bf16_cpu = lambda: True
        return library

    asked = []
    fetcher = SimpleNamespace(get_kernel=lambda name, **_: asked.append(name))
    sys.modules["kernels"] = fetcher
    ctypes.cdll.LoadLibrary = load_with_bf16
    if is_guarded:
        import_bitsandbytes()
    else:
        importlib.import_module("bitsandbytes")
    assert sys.modules["kernels"] is fetcher
    return asked


def test_a_plain_import_asks_the_hub_for_a_kernel_and_ours_does_not():
    assert on_ranks(1, kernels_asked_for, False) == [["kernels-community/quantization-bitsandbytes"]]
    assert on_ranks(1, kernels_asked_for, True) == [[]]
