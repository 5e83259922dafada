"""The five jobs of docs/workloads.md at their real shapes, in their own cards' memory and precision."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_check.case import SMALL
from benchmarks.gpu_check.inputs import TINY_SHAPES, save_blocks, save_model, save_rows, save_tokenizer, text
from benchmarks.gpu_check.training import STEPS, has_the_memory_of, train_on_card
from orchestrator import Job

_JOBS = Path(__file__).parents[2] / "jobs"
_SMALL_LENGTH = 96
_MULTILINGUAL_VOCABULARY = 119_547
_ROOM_FOR_A_TEMPLATE = 48


class Workload(NamedTuple):
    model: str | None
    """None where the job draws its own weights."""
    card: str
    precision: str
    workers: int = 1


WORKLOADS = {
    "gpt2-chat-log": Workload("gpt2", "GTX1060", "fp32"),
    "llama2-7b-sentiment-t4": Workload("llama-2-7b", "T4", "fp16"),
    "t0-11b-ia3-rte": Workload("t0-11b", "A100-80GB", "bf16"),
    "mamba-2.8b-16k": Workload("mamba-2.8b", "A100-80GB", "bf16"),
    "hgrn-bit-370m": Workload(None, "A10G", "bf16", workers=4),
}


def check(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    workload = WORKLOADS[name]
    workers = min(workload.workers, torch.cuda.device_count() or 2)
    if not has_the_memory_of(workload.card):
        yield {"status": "skipped", "summary": f"It needs the memory of {workload.card}."}
        return
    yield from train_on_card(_job(name, workload, workers, folder), workload.card, folder, workers)


def _job(name: str, workload: Workload, workers: int, folder: Path) -> Job:
    """With fewer GPUs than the job is for, each keeps its share of the batch."""
    job = Job.load(_JOBS / f"{name}.yaml")
    length = _SMALL_LENGTH if SMALL else job.data.max_length
    batch_size = job.train.batch_size * workers // workload.workers
    keys = {"data.eval": None, "data.max_length": length, "output": {"path": str(folder / "run")}}
    keys |= {"train.batch_size": batch_size, "train.epochs": None, "train.steps": STEPS}
    keys |= {"train.precision": workload.precision, "data.train": _data(job, STEPS * batch_size, length, folder)}
    if workload.model:
        return job.replace(keys | {"model.path": save_model(workload.model, folder), "model.tokenizer": None})
    sizes = TINY_SHAPES["hgrn_bit"] if SMALL else {"vocab_size": _MULTILINGUAL_VOCABULARY}
    return job.replace(keys | {"model.tokenizer": save_tokenizer(folder / "tokenizer"), "model.config": sizes})


def _data(job: Job, count: int, length: int, folder: Path) -> str:
    """Every example has about the job's greatest length."""
    if job.task.type == "classification":
        return save_rows([{"text": text(length - 1, n), "label": n % 3} for n in range(count)], folder)
    if job.task.type == "multiple_choice":
        premises = (text(length - _ROOM_FOR_A_TEMPLATE, n) for n in range(count))
        return save_rows([{"premise": it, "hypothesis": "so", "label": n % 2} for n, it in enumerate(premises)], folder)
    return save_blocks(count, length, folder)
