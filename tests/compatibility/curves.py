"""Trains one small job of each kind, and writes their curves: python -m tests.compatibility.curves [FILE]

Write tests/fixtures/curves.json again only for a change that is meant to alter what is learned, and say so in
CHANGELOG.md. To compare two checkouts on one machine, write a file from each: they must agree to the last digit.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

import orchestrator
from tests.support.tasks import with_answers
from tests.support.tiny import save_model, uneven_rows, write_rows

STORED = Path(__file__).parents[1] / "fixtures/curves.json"

PAIRS = {"task": "sft", "data.prompt": "{question}=", "data.completion": "{answer}"}
LORA = {"adapter": {"type": "lora", "rank": 4}}
# The model's family, and the job's keys.
JOBS = {
    "sft-full": ("llama", PAIRS),
    "sft-lora": ("llama", PAIRS | LORA),
    "nf4": ("llama", PAIRS | LORA | {"model.quantization": "nf4"}),
    "dpo": ("llama", LORA | {"task": "dpo", "data.prompt": "{question}=", "data.chosen": "{answer}"}),
    "classification": ("bert", {"task": "classification", "data.text": "{question}={answer}", "data.label": "size"}),
    "multiple-choice": ("t5", {"task": "multiple_choice", "data.prompt": "{question}=", "adapter": "ia3"}),
    "text": ("gpt2", {"task": "text", "data.text": "{question} {answer}", "data.max_length": 32}),
    "t5": ("t5", PAIRS),
    "adafactor": ("t5", PAIRS | {"train.optimizer": "adafactor"}),
    "mamba": ("mamba", PAIRS),
    "hgrn-bit": ("hgrn_bit", PAIRS),
}


def job_of(name, folder):
    """Makes the job's model and data in an empty folder."""
    family, keys = JOBS[name]
    data = {}
    for part, rows in {"train": uneven_rows(11), "eval": uneven_rows(5, seed=1)}.items():
        if keys["task"] in ("dpo", "classification", "multiple_choice"):
            rows = with_answers(rows)
        data[part] = str(write_rows(folder / f"{part}.jsonl", rows))
    job = orchestrator.Job(
        task="sft",
        model={"path": str(save_model(folder / "model", family))},
        data=data,
        train={"batch_size": 5, "steps": 5, "learning_rate": 3e-3, "weight_decay": 0.1, "warmup": 2},
        output={"path": str(folder / "run")},
    )
    return job.replace({"train.precision": "fp32", **keys})


def curves_of(name, folder):
    """Trains the job. Gives each step's loss and gradient norm, and the evaluation loss before and after."""
    run = orchestrator.run(job_of(name, folder), ray=False, quiet=True)
    return {
        "loss": [step["loss"] for step in run.metrics],
        "grad_norm": [step["grad_norm"] for step in run.metrics],
        "eval_loss": [run.summary["eval_before"]["loss"], run.summary["eval"]["loss"]],
    }


def write_curves(file=STORED):
    torch.set_num_threads(1)  # the order of a sum, and so its last digits, depends on the number of threads
    curves = {}
    for name in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            curves[name] = curves_of(name, Path(folder))
    Path(file).write_text(json.dumps(curves, indent=1) + "\n")


if __name__ == "__main__":
    write_curves(*sys.argv[1:])
