"""The models of `gpu_check`: each is planned for this machine, and then trained for a few steps in fresh processes."""

import importlib
import importlib.util
import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import multiprocessing
from transformers import AutoConfig

from orchestrator import Job, Plan
from orchestrator.data.examples import Example, Sizes
from orchestrator.engine.memory import MemoryMeter, memory_cap
from orchestrator.engine.optimizer import fresh_progress
from orchestrator.engine.ranks import Ranks, join_on_this_node
from orchestrator.engine.rehearsal import rehearse
from orchestrator.engine.step import Learner
from orchestrator.engine.worker import load_backend
from orchestrator.models.config import load_config
from orchestrator.models.loading import Blueprint
from orchestrator.planner.answer import memory_of
from orchestrator.planner.precision import settle_precision
from orchestrator.planner.reasons import why_nothing_fits
from orchestrator.planner.search import Situation
from orchestrator.planner.subject import Row
from orchestrator.spec.events import ignore
from orchestrator.spec.hardware import Hardware
from orchestrator.tasks.next_token import next_token

_TIMED_STEPS = 3
_SMALL_LENGTH, _SMALL_CAP = 64, "1GiB"


def _llama(width: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": key_heads, **sizes}


def _gpt2(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads, "vocab_size": vocabulary}
    return {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0, **sizes}


def _t5(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"d_model": width, "d_ff": inner, "num_layers": layers, "num_heads": heads, "vocab_size": vocabulary}
    return {"model_type": "t5", "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, **sizes}


_LLAMA_1B, _LLAMA_7B = _llama(2048, 5632, 22, 32, 4, 32000), _llama(4096, 11008, 32, 32, 32, 32000)
_SMALL = {"llama": _llama(128, 384, 6, 4, 2, 2048), "gpt2": _gpt2(128, 6, 4, 2048), "t5": _t5(128, 384, 4, 2, 2048)}


class Case(NamedTuple):
    name: str
    config: dict[str, Any]
    length: int
    rows: int
    """For each worker."""
    keys: dict[str, Any]
    needs: tuple[str, ...] = ()
    workers: int = 1


_OFFLOAD = {"plan": {"zero": 3, "offload_optimizer": "cpu"}}
CASES = (
    Case("llama-1b-full", _LLAMA_1B, 1024, 4, {}),
    Case("llama-7b-nf4", _LLAMA_7B, 512, 4, {"adapter": "lora", "model.quantization": "nf4"}, ("bitsandbytes",)),
    Case("llama-1b-zero3", _LLAMA_1B, 1024, 2, {"plan.zero": 3}, ("deepspeed",), workers=2),
    Case("t5-3b-ia3", _t5(2048, 5120, 24, 32, 32128), 256, 8, {"adapter": "ia3"}),
    Case("llama-1b-offload", _LLAMA_1B, 1024, 2, _OFFLOAD, ("deepspeed",)),
    Case("gpt2-1.5b-lora", _gpt2(1600, 48, 25, 50257), 1024, 2, {"adapter": "lora", "plan.recompute": 0.5}),
    Case("llama-7b-lora", _LLAMA_7B, 2048, 2, {"adapter": "lora"}),
)
"""The most telling first, as time may run out."""


class _SameExamples:
    """Stands for `Examples`."""

    def __init__(self, row: Row, count: int) -> None:
        self._row, self.sizes = row, Sizes(*(np.full(count, size) for size in row[:3]))

    def __getitem__(self, index: int) -> Example:
        return self._row.example()


def check_case(case: Case, hardware: Hardware, small: bool, deadline: float) -> dict[str, Any]:
    def unmeasured(status: str, reason: str) -> dict[str, Any]:
        return {"name": case.name, "status": status, "reason": reason}

    if missing := [name for name in case.needs if not importlib.util.find_spec(name)]:
        return unmeasured("skipped", f"needs {missing[0]}")
    if hardware.kind != "cpu" and hardware.slots < case.workers:
        return unmeasured("skipped", f"needs {case.workers} GPUs")
    if time.monotonic() > deadline:
        return unmeasured("out of time", "not started")
    with tempfile.TemporaryDirectory() as scratch:
        job, examples = _job(case, hardware, small, scratch)
        situation = Situation(job, hardware, case.workers, examples.sizes)
        if not (plan := situation.fastest(situation.fits)):
            return unmeasured("does not fit", why_nothing_fits(situation))
        if plan.zero and not importlib.util.find_spec("deepspeed"):
            return unmeasured("skipped", f"needs deepspeed for {plan.describe()}")
        forecast, memory = situation.forecaster.forecast(plan), memory_of(situation, plan)
        predicted = {
            "tensor_bytes": forecast.peak.total,
            "capped_bytes": memory.capped_bytes,
            "device_bytes": memory.device_bytes,
            "worker_host_bytes": forecast.worker_host_bytes,
            "step_seconds": situation.speedometer.step_seconds(plan),
        }
        planned = {"plan": plan, "precision": job.train.precision, "predicted": predicted}
        try:
            measured = _measure(job, plan, examples, hardware.kind != "cpu", Path(scratch), deadline)
        except TimeoutError:
            return unmeasured("out of time", "stopped") | planned
        except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException) as error:
            return unmeasured("failed", str(error)) | planned
    tokens = int((examples.sizes.length + examples.sizes.target_length).sum())
    return {
        "name": case.name,
        "status": "measured",
        **planned,
        "measured": measured,
        "memory_error": predicted["capped_bytes"] / measured["capped_bytes"] - 1,
        "tokens_per_second": tokens / measured["step_seconds"],
    }


def _job(case: Case, hardware: Hardware, small: bool, folder: str) -> tuple[Job, _SameExamples]:
    config, length = (_SMALL[case.config["model_type"]], _SMALL_LENGTH) if small else (case.config, case.length)
    AutoConfig.for_model(**config).save_pretrained(folder)
    job = Job(
        task="sft",
        model={"path": folder, "init": "random"},
        data={"train": "unused.jsonl"},
        train={"batch_size": case.rows * case.workers},
        resources={"device_memory": _SMALL_CAP if small else None},
        output={"path": folder},
    ).replace(case.keys)
    config = load_config(job.model)
    job = job.replace({"train.precision": settle_precision(job, config, hardware, ignore)}).with_defaults()
    row = Row(length, length // 4, length // 4) if config.is_encoder_decoder else Row(length, 0, length - 1)
    return job, _SameExamples(row, job.train.batch_size)


def _measure(job: Job, plan: Plan, examples: _SameExamples, on_gpu: bool, folder: Path, deadline: float) -> dict:
    """The most that any rank measured."""
    ranks = multiprocessing.spawn(_train, (job, plan, examples, on_gpu, folder), plan.workers, join=False)
    try:
        while not ranks.join(timeout=1):
            if time.monotonic() > deadline:
                raise TimeoutError
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()
    figures = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(plan.workers)]
    return {name: max(own[name] for own in figures) for name in figures[0]}


def _train(rank: int, job: Job, plan: Plan, examples: Any, on_gpu: bool, folder: Path) -> None:
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if plan.zero:
        importlib.import_module("orchestrator.engine.backends.zero")
    if plan.zero or plan.workers > 1:
        join_on_this_node(folder / "meeting", device, rank, plan.workers, timeout=300)
    blueprint, ranks, started = Blueprint(job, ignore), Ranks.of_process_group(device), time.perf_counter()
    with memory_cap(device, job.resources.device_memory):
        meter = MemoryMeter(device)
        with closing(load_backend(blueprint, job, plan, ranks)) as backend:
            figures = {"loading_seconds": time.perf_counter() - started}
            learner = Learner(next_token(blueprint.model.config, plan.packing), backend, plan, ranks)
            rehearse(job, learner, examples, ignore)
            figures |= {"step_seconds": _step_seconds(job, learner, examples), "capped_bytes": meter.peak_bytes()}
            figures |= _gpu_figures(device) if on_gpu else {}
            figures["worker_host_bytes"] = psutil.Process().memory_info().rss
    (folder / f"rank-{rank}.json").write_text(json.dumps(figures))


def _step_seconds(job: Job, learner: Learner, examples: Any) -> float:
    progress, seconds = fresh_progress(job.train), []
    for _ in range(_TIMED_STEPS):
        started = time.perf_counter()
        loss, _norm = learner.step(learner.prepare(range(job.train.batch_size), examples), 1e-6, progress, seed=0)
        seconds.append(time.perf_counter() - started)
        if not np.isfinite(loss):
            raise ArithmeticError(f"the loss is {loss}")
    return statistics.median(seconds)


def _gpu_figures(device: torch.device) -> dict[str, int]:
    free, total = torch.cuda.mem_get_info(device)
    runtime = total - free - torch.cuda.memory_reserved(device)  # with whatever else runs on this GPU
    return {
        "tensor_bytes": torch.cuda.max_memory_allocated(device),
        "device_bytes": torch.cuda.max_memory_reserved(device) + runtime,
    }
