"""What NVMe offload needs: a folder of its own, and DeepSpeed's compiled I/O ops."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ninja
from deepspeed.ops.op_builder import AsyncIOBuilder
from torch.utils.cpp_extension import get_default_build_root

from orchestrator.spec.errors import JobError
from orchestrator.spec.job import Job
from orchestrator.spec.plan import Plan

_OPS = ("async_io", "pin_memory")


def private_swap_folder(job: Job, plan: Plan) -> str | None:
    """DeepSpeed empties the folder that it is given, and other runs may use the same disk."""
    if not job.resources.nvme_path or "nvme" not in (plan.offload_optimizer, plan.offload_parameters):
        return None
    try:
        Path(job.resources.nvme_path).mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="orchestrator-", dir=job.resources.nvme_path)
    except OSError as error:
        raise JobError(f"resources.nvme_path: {error}. Name a folder that every node can write to.") from None


def build_nvme_ops() -> None:
    """The first time on a node, this compiles for some minutes."""
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # the virtual environment may not be activated
    if not AsyncIOBuilder().is_compatible():
        raise JobError("NVMe offload needs libaio and a C++ compiler on every node: apt install libaio-dev g++.")
    with sole_builder():
        AsyncIOBuilder().load()


@contextmanager
def sole_builder() -> Iterator[None]:
    """torch marks a build with a file that outlives a killed builder, and then waits on it for ever.

    A lock of the kernel's dies with its holder, so whoever gets that one knows any such mark to be stale.
    """
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root.mkdir(parents=True, exist_ok=True)
    with (root / "orchestrator.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for op in _OPS:
            for mark in list(root.glob(f"**/{op}/lock")):
                mark.unlink()
        yield
