"""What `plan` says of current models at their real shapes: python -m benchmarks.current_models ARCHITECTURES

ARCHITECTURES has a folder with the config.json of each model. All get 4-bit weights, LoRA of rank 8 on the experts
too, and examples of 2,048 tokens, on a machine with 32 GiB of RAM.
"""

import argparse
from pathlib import Path

import orchestrator
from orchestrator.spec.answer import Answer
from orchestrator.spec.units import GIB
from tests.support.planning import bare_job

# The model's folder, the GPU, and `plan.offload_parameters` if it is pinned.
CASES = (
    ("qwen3-30b-a3b", "RTX4090", None),
    ("gpt-oss-20b", "V100-16GB", "none"),
    ("gpt-oss-20b", "T4", None),
    ("qwen3.5-9b-text", "RTX4090", None),
    ("llama-3.1-8b", "RTX4090", None),
)


def answer_for(architectures: Path, name: str, gpu: str, offload: str | None = None) -> Answer:
    keys = {"adapter": {"type": "lora", "rank": 8}, "model.quantization": "nf4", "data.max_length": 2048}
    if offload:
        keys["plan.offload_parameters"] = offload
    return orchestrator.plan(bare_job(architectures / name, keys), gpu=gpu, host_memory="32GiB")


def verdict_of(answer: Answer) -> str:
    if answer.tight:
        return "tight"
    return "fits" if answer.fits else "does not fit"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=Path)
    architectures = parser.parse_args().architectures.resolve()
    print("| Model | GPU | Verdict | Plan | Weights on the device, GiB | In all, GiB | Step, s |")
    print("|---|---|---|---|--:|--:|--:|")
    for name, gpu, offload in CASES:
        answer = answer_for(architectures, name, gpu, offload)
        memory = answer.memory
        total = f"{memory.device_bytes / GIB:.1f} of {memory.device_limit_bytes / GIB:.1f}"
        figures = f"{memory.parts['weights'] / GIB:.1f} | {total} | {answer.estimated_step_seconds:.1f}"
        plan = f"{answer.precision}, {answer.plan.describe_methods()}"
        print(f"| {name} | {gpu} | {verdict_of(answer)} | {plan} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
