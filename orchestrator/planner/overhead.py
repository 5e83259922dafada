"""The memory that a worker takes beyond its tensors. `device_profile.py` has the terms of CPU workers."""

from orchestrator.spec.job import Job
from orchestrator.spec.paths import is_uri
from orchestrator.spec.plan import Plan
from orchestrator.spec.units import GIB, MIB
from orchestrator.storage.transfer import MOST_BYTES_IN_FLIGHT, UPLOAD_BLOCK_BYTES

GPU_ALLOCATOR_SLACK = 0.12
"""Reserved over allocated memory. Published runs show 12–24%; near its limit, torch gives back what it can."""
GPU_ERROR = 0.04
"""The margin of a prediction: the median error on the published runs in `docs/benchmarks.md`."""

# Assumed. `make gpu-check` measures the first and the last.
_GPU_CONTEXT = 512 * MIB
_GPU_COLLECTIVES = 512 * MIB
IDLE_GPU_WORKER = 5 * GIB // 2

# RAM, rounded up.
RAY_ON_A_NODE = GIB
IDLE_CPU_WORKER = 3 * GIB // 4
_BLOCKS_IN_HAND = 3  # the one that is read, the one before it, and the store's unfinished part


def gpu_runtime(plan: Plan) -> int:
    """Gives the bytes that are on the device, and outside torch's allocator."""
    return _GPU_CONTEXT + (_GPU_COLLECTIVES if plan.workers > 1 else 0)


def upload(job: Job) -> int:
    """Gives the RAM for sending a checkpoint to an object store, which goes on beside training."""
    is_remote = is_uri(job.output.path) and not job.output.path.startswith("file://")
    return MOST_BYTES_IN_FLIGHT + _BLOCKS_IN_HAND * UPLOAD_BLOCK_BYTES if is_remote else 0
