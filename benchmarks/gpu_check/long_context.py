"""Llama-3.1-8B with no plan: QLoRA on 100,000 tokens in 24 GB, and all weights with the optimizer's state in RAM."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.gpu_check.case import SMALL
from benchmarks.gpu_check.inputs import save_model, save_rows, text
from benchmarks.gpu_check.training import STEPS, has_the_memory_of, train_on_card
from orchestrator import Job
from orchestrator.spec.units import GIB


class Setup(NamedTuple):
    card: str
    host_gib: int
    tokens: int
    keys: dict[str, Any]
    plan_when_small: dict[str, Any]
    """Tiny shapes would fit without the steps that the case is there to try."""


SETUPS = {
    "qlora-100k": Setup(
        "RTX4090",
        32,
        100_000,
        {"adapter": {"type": "lora", "rank": 32}, "model.quantization": "nf4"},
        {"mlp_chunk_tokens": 32, "offload_activations": "cpu"},
    ),
    "all-weights": Setup("H100", 105, 2048, {}, {"zero": 0, "offload_optimizer": "cpu"}),
}


def check(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    setup = SETUPS[name]
    if not has_the_memory_of(setup.card) or not (SMALL or psutil.virtual_memory().total >= setup.host_gib * GIB):
        yield {"status": "skipped", "summary": f"It needs the memory of {setup.card}, and {setup.host_gib} GiB of RAM."}
        return
    tokens = 96 if SMALL else setup.tokens
    rows = [{"prompt": text(8, seed), "completion": text(tokens - 9, -seed)} for seed in range(STEPS)]
    job = Job(
        task="sft",
        model={"path": save_model("llama-3.1-8b", folder), "config": {"max_position_embeddings": 131_072}},
        data={"train": save_rows(rows, folder), "max_length": tokens},
        train={"batch_size": 1, "steps": STEPS, "precision": "bf16"},
        resources={"host_memory": setup.host_gib * GIB},
        plan=setup.plan_when_small if SMALL else {},
        output={"path": str(folder / "run")},
    )
    yield from train_on_card(job.replace(setup.keys), setup.card, folder)
