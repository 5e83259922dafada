"""Where the tuned plan of a job is kept, and what it depends on."""

from orchestrator.data.cache import cache_path, key_of
from orchestrator.data.examples import EncodedData, Sizes
from orchestrator.runtime.identity import identify
from orchestrator.spec.events import Listener, Notice, Planned
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.spec.tuning import quickest
from orchestrator.spec.units import GIB
from orchestrator.spec.validity import GATHERING_KEYS
from orchestrator.storage.location import Location
from orchestrator.storage.tunings import TuningFile

# The learning rate, the seed and the number of steps change neither speed nor memory.
_WORK = {
    "task": True,
    "model": {"init", "quantization", "config"},
    "adapter": True,
    "train": {"batch_size": True, "precision": True, "optimizer": {"type"}},
    "output": {"eval_generate"},
}


def tunings_folder(job: Job) -> Location:
    return Location(cache_path(job)) / "tuned"


def tuning_file(job: Job, data: EncodedData, hardware: Hardware, workers: int) -> TuningFile:
    """`job` has its defaults written out and its precision settled."""
    identity = identify(job, data, origin=None).model_dump(include={"model", "train_data", "eval_data"})
    work = key_of(job.model_dump(include=_WORK), identity)  # type: ignore[arg-type]
    # The RAM that a machine reports differs a little from one boot to the next.
    nodes = sorted(
        (it.device.name, round(it.device.memory_bytes / GIB), it.slots, it.cpus, round(it.host_memory_bytes / GIB))
        for it in hardware.nodes
    )
    limits = job.resources.model_dump(include={"device_memory", "host_memory", "nvme_path"})
    # Stored tunings are named without the keys of gathering, unless those are pinned.
    pins = job.plan.model_dump(exclude={key for key in GATHERING_KEYS if getattr(job.plan, key) is None})
    return TuningFile(tunings_folder(job) / work, key_of(nodes, workers, limits, pins))


def tokens_of_run(job: Job, sizes: Sizes) -> float:
    examples = job.train.total_steps(len(sizes)) * min(job.train.batch_size, len(sizes))
    return examples * float(sizes.unpadded.mean())


def tuned_plan(file: TuningFile, tokens: float, emit: Listener) -> Planned | None:
    """The run may be longer or shorter than the job that was tuned, and only a long one repays compiling."""
    if (tuning := file.read()) is None:
        if reason := file.why_unused():
            emit(Notice(message=reason))
        return None
    winner = quickest(tuning.trials, tokens)
    reason = (
        f"tuned on this hardware: the fastest of {len(tuning.trials)} measured, "
        f"at {winner.tokens_per_second:,.0f} tokens/s"
    )
    return Planned(plan=winner.plan, reason=reason, predicted_memory_bytes=winner.predicted_memory_bytes)
