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

from benchmarks.gpu_check.case import SMALL
from benchmarks.gpu_check.inputs import save_blocks, save_model
from benchmarks.gpu_check.training import STEPS, measured, planned
from orchestrator import Job
from orchestrator.data.batches import step_batch
from orchestrator.data.examples import Examples
from orchestrator.engine.assignment import Assignment

_SMALL_LENGTH, _SMALL_BATCH = 32, 4


class Contest(NamedTuple):
    model: str
    quantization: str
    dropout: float
    length: int
    batch_size: int
    published_tokens_per_second: int
    """On an H100."""


CONTESTS = {
    "llama-3.1-8b-lora": Contest("llama-3.1-8b", "none", 0.1, 4096, 32, 12_473),
    "qwen3-8b-qlora": Contest("qwen3-8b", "nf4", 0.0, 2048, 8, 9_400),
}


def check(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    contest = CONTESTS[name]
    length, batch_size = (_SMALL_LENGTH, _SMALL_BATCH) if SMALL else (contest.length, contest.batch_size)
    job = Job(
        task="text",
        model={"path": save_model(contest.model, folder), "quantization": contest.quantization},
        adapter={"type": "lora", "rank": 16, "alpha": 32, "dropout": contest.dropout},
        data={"train": save_blocks(STEPS * batch_size, length, folder), "max_length": length},
        train={"batch_size": batch_size, "steps": STEPS, "learning_rate": 1e-4, "precision": "bf16"},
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


def _has_learned(figures: dict[str, Any]) -> bool:
    """A trainer whose gradients are zero is fast, and its figure means nothing."""
    return all(math.isfinite(norm) and norm > 0 for norm in figures["gradient_norms"])


def _write_order(assignment: Assignment, folder: Path) -> None:
    job, examples = assignment.job, Examples(assignment.data.train.shards)
    indices = [index for step in range(1, STEPS + 1) for index in step_batch(job.train, len(examples), step)]
    rows = [examples[int(index)]["input_ids"].tolist() for index in indices]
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
