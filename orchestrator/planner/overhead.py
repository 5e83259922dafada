"""The memory that a worker takes beyond its tensors."""

from orchestrator.spec.job import Job
from orchestrator.spec.paths import is_uri
from orchestrator.spec.plan import Plan
from orchestrator.spec.units import GIB, MIB
from orchestrator.storage.transfer import MOST_BYTES_IN_FLIGHT, UPLOAD_BLOCK_BYTES

GPU_ALLOCATOR_SLACK = 0.12
"""Reserved over allocated memory. Published runs show 12–24%; near its limit, torch gives back what it can."""
HEAP_SLACK = 0.7
"""Where the C library is left to keep freed blocks: this share of the tensors that come and go. Runs show 0.2–0.7."""

# The margins. `docs/benchmarks.md` has the measurements that they follow from.
GPU_ERROR = 0.04
"""The median error on published runs."""
CPU_ERROR = 0.01
"""No measured run under a cap has exceeded its prediction by more."""
HEAP_ERROR = 0.25
"""An allowance for runs in which the C library keeps freed blocks, whose gaps differ from run to run."""

# Assumed. `make gpu-check` measures the first and the last.
_GPU_CONTEXT = 512 * MIB
_GPU_COLLECTIVES = 512 * MIB
IDLE_GPU_WORKER = 5 * GIB // 2

# RAM, rounded up.
IDLE_CPU_WORKER = 3 * GIB // 4
RAY_ON_A_NODE = GIB
_GLOO_SEGMENTS = 2 * MIB  # through which a sum passes from rank to rank
_BLOCKS_IN_HAND = 3  # the one that is read, the one before it, and the store's unfinished part


def gpu_runtime(plan: Plan) -> int:
    """On the device, and outside torch's allocator."""
    return _GPU_CONTEXT + _GPU_COLLECTIVES * (plan.workers > 1)


def upload(job: Job) -> int:
    """RAM for sending a checkpoint to an object store, which goes on beside training."""
    is_remote = is_uri(job.output.path) and not job.output.path.startswith("file://")
    return MOST_BYTES_IN_FLIGHT + _BLOCKS_IN_HAND * UPLOAD_BLOCK_BYTES if is_remote else 0


def cpu_scratch(plan: Plan, modules: int) -> int:
    """Python's objects, as `benchmarks.memory_cpu --scratch` measures them. ZeRO-3 makes classes for each module."""
    objects = 11 * MIB + modules * 27 * 2**10 if plan.zero == 3 else 7 * MIB + modules * 3 * 2**10
    return objects + _GLOO_SEGMENTS * (plan.workers > 1)
