"""What `plan` says of Llama-3.1-8B on long sequences: python -m benchmarks.long_context_plans ARCHITECTURES

ARCHITECTURES has a folder `llama-3.1-8b` with the model's config.json. A step is one example, and no plan key is fixed.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import orchestrator
from benchmarks.current_models import verdict_of
from orchestrator.spec.answer import Answer
from orchestrator.spec.units import GIB
from tests.support.planning import bare_job

_LORA = {"adapter": {"type": "lora", "rank": 32}}
METHODS: dict[str, dict[str, Any]] = {"QLoRA": _LORA | {"model.quantization": "nf4"}, "LoRA": _LORA, "All weights": {}}


class Case(NamedTuple):
    method: str
    tokens: int
    gpu: str
    gpus: int = 1
    host_memory: str | None = "128GiB"


CASES = (
    Case("QLoRA", 100_000, "RTX4090"),
    Case("QLoRA", 400_000, "H100"),
    Case("LoRA", 131_072, "H100"),
    Case("All weights", 500_000, "H100", gpus=8, host_memory=None),
    Case("All weights", 2048, "H100", host_memory="105GiB"),
)


def answer_for(architectures: Path, case: Case) -> Answer:
    keys = METHODS[case.method] | {"data.max_length": case.tokens, "train.batch_size": 1}
    keys["model.config"] = {"max_position_embeddings": max(case.tokens, 131_072)}
    job = bare_job(architectures / "llama-3.1-8b", keys)
    return orchestrator.plan(job, gpu=case.gpu, gpus=case.gpus, host_memory=case.host_memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=Path)
    architectures = parser.parse_args().architectures.resolve()
    print("| Method | Tokens | GPUs | Verdict | Plan | Device, GiB | RAM, GiB |\n|---|--:|---|---|---|--:|--:|")
    for case in CASES:
        answer = answer_for(architectures, case)
        memory = answer.memory
        device = f"{memory.device_bytes / GIB:.1f} of {memory.device_limit_bytes / GIB:.1f}"
        host = f"{memory.host_bytes / GIB:.0f} of {memory.host_limit_bytes / GIB:.0f}"
        job = f"{case.method} | {case.tokens:,} | {case.gpus} × {case.gpu}"
        print(f"| {job} | {verdict_of(answer)} | {answer.plan.describe_methods()} | {device} | {host} |", flush=True)


if __name__ == "__main__":
    main()
