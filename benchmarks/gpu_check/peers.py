"""LoRA and QLoRA of 8B models beside TRL with Liger, and Unsloth, on the same weights and the same tokens.

The settings are those of the best published figures: NVIDIA's NeMo AutoModel for Llama, and Surogate for Qwen3.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu_check.case import SMALL
from benchmarks.gpu_check.inputs import save_blocks, save_model, save_rows, text
from benchmarks.gpu_check.training import measured, planned
from orchestrator import Job
from orchestrator.data.batches import step_batch
from orchestrator.data.examples import Examples
from orchestrator.engine.assignment import Assignment

_SMALL_LENGTH, _SMALL_BATCH = 32, 4
_STEPS = 3


class Contest(NamedTuple):
    model: str
    quantization: str
    dropout: float
    length: int
    batch_size: int
    published_tokens_per_second: int | None
    """On an H100."""
    common_share: float = 0.0
    """Of each example's tokens, so many are a prompt that all have. Half of the others are trained."""


CONTESTS = {
    "llama-3.1-8b-lora": Contest("llama-3.1-8b", "none", 0.1, 4096, 32, 12_473),
    "qwen3-8b-qlora": Contest("qwen3-8b", "nf4", 0.0, 2048, 8, 9_400),
    "llama-3.1-8b-shared-prefix": Contest("llama-3.1-8b", "none", 0.0, 2048, 32, None, common_share=0.75),
}


def check(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    contest = CONTESTS[name]
    length, batch_size = (_SMALL_LENGTH, _SMALL_BATCH) if SMALL else (contest.length, contest.batch_size)
    job = Job(
        task="sft" if contest.common_share else "text",
        model={"path": save_model(contest.model, folder), "quantization": contest.quantization},
        adapter={"type": "lora", "rank": 16, "alpha": 32, "dropout": contest.dropout},
        data={"train": _save_data(contest, _STEPS * batch_size, length, folder), "max_length": length},
        train={"batch_size": batch_size, "steps": _STEPS, "learning_rate": 1e-4, "precision": "bf16"},
        output={"path": str(folder / "run")},
    )
    job = job.replace({"train.warmup": 0, "train.schedule": "constant"})
    assignment, predicted = planned(job)
    ours = measured(assignment, folder)
    result = {"plan": assignment.plan, "predicted": predicted, "ours": ours}
    result["published_tokens_per_second"] = contest.published_tokens_per_second
    yield result
    _write_order(assignment, folder)
    words, is_right = [f"{ours['tokens_per_second']:,.0f} tokens/s"], _has_learned(ours)
    for peer, path in (("trl", ""), ("unsloth", os.environ["GPU_CHECK_UNSLOTH_PATH"])):
        theirs = result[peer] = _run_peer(peer, path, folder)
        if theirs["status"] == "passed":
            theirs["ours_is_times_as_fast"] = ours["tokens_per_second"] / theirs["tokens_per_second"]
            words.append(f"{theirs['ours_is_times_as_fast']:.2f} × {peer}")
        else:
            words.append(f"{peer} {theirs['status']}")
        is_right = is_right and theirs["status"] != "failed"
        yield result | {"status": "passed" if is_right else "failed", "summary": f"{', '.join(words)}."}


def _save_data(contest: Contest, count: int, length: int, folder: Path) -> str:
    if not contest.common_share:
        return save_blocks(count, length, folder)
    common = text(int(contest.common_share * length), seed=0)
    half = (length - len(common)) // 2
    rows = [{"prompt": common + text(half, seed), "completion": text(half - 1, -seed)} for seed in range(1, count + 1)]
    return save_rows(rows, folder)


def _has_learned(figures: dict[str, Any]) -> bool:
    """A trainer whose gradients are zero is fast, and its figure means nothing."""
    return all(math.isfinite(norm) and norm > 0 for norm in figures["gradient_norms"])


def _write_order(assignment: Assignment, folder: Path) -> None:
    job, examples = assignment.job, Examples(assignment.data.train.shards)
    indices = [index for step in range(1, _STEPS + 1) for index in step_batch(job.train, len(examples), step)]
    rows = []
    for example in map(examples.__getitem__, indices):
        labels = np.where(example["trained"], example["input_ids"], -100)
        rows.append({"input_ids": example["input_ids"].tolist(), "labels": labels.tolist()})
    (folder / "order.json").write_text(json.dumps({"job": job.model_dump(mode="json"), "rows": rows}))


def _run_peer(peer: str, path: str, folder: Path) -> dict[str, Any]:
    if not path and not find_spec(peer):
        return {"status": "skipped", "reason": "it is not installed"}
    environment = os.environ | ({"PYTHONPATH": path} if path else {})
    # With -P, this folder's modules do not hide libraries of the same name.
    command = [sys.executable, "-P", str(Path(__file__).with_name("peer_trainer.py")), peer, str(folder)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        return {"status": "failed", "output": done.stderr[-4000:]}
    figures = json.loads((folder / f"{peer}.json").read_text())
    return figures | {"status": "passed" if _has_learned(figures) else "failed"}
