"""Under a cap that its whole batch breaks, a job trains with no plan given, and learns the same."""

import json
import subprocess
import sys

import pytest

from orchestrator import Job, Run
from tests.support.command import curve, job_file
from tests.support.memory import MODELS
from tests.support.ranks import assign, train_all
from tests.support.tiny import write_rows


def run_alone(job):
    """In a process of its own, as a cap changes the allocator for good."""
    command = [sys.executable, "-m", "orchestrator", "run", job_file(job), "--no-ray", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), curve(Run(job.output.path).metrics)


def check_planned_run(job, cap):
    def variant(name, overrides):
        return job.replace({"output.path": f"{job.output.path}-{name}"} | overrides)

    capped = {"resources.device_memory": cap}
    # The capped one first: what an uncapped run has freed would count as part of the idle process.
    whole = train_all({"capped": assign(variant("broken", capped)), "free": assign(variant("free", {}))})
    assert "can't allocate memory" in str(whole["capped"].error)
    summary, learned = run_alone(variant("planned", capped))
    assert summary["plan"]["accumulation"] > 1 or summary["plan"]["recompute"] > 0
    assert summary["recoveries"] == []
    assert summary["peak_memory_bytes"] <= variant("planned", capped).resources.device_memory
    assert -0.02 <= summary["predicted_memory_bytes"] / summary["peak_memory_bytes"] - 1 <= 0.10
    assert learned[1::5] + learned[2::5] == pytest.approx(whole["free"].curve, rel=1e-4)
    print(summary)


@pytest.mark.slow
def test_a_small_model(tiny_job, tiny_model, tmp_path):
    rows = [{"question": "a" * length, "answer": "b" * length} for length in (200, 30, 90, 150, 20, 60)]
    keys = {"model.path": str(tiny_model("llama", **MODELS["llama"])), "adapter": "lora", "data.eval": None}
    keys |= {"data.train": str(write_rows(tmp_path / "rows.jsonl", rows)), "train.batch_size": 3, "train.steps": 2}
    check_planned_run(tiny_job(keys), "200MiB")


@pytest.mark.slow
def test_smollm2_on_gsm8k(shared, tmp_path):
    data = {"prompt": "Question: {question}\nAnswer:", "completion": " {answer}"}
    job = Job(
        task="sft",
        model={"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        adapter="lora",
        data={"train": {"path": str(shared / "data/gsm8k/train.jsonl"), "limit": 16}, **data},
        train={"batch_size": 4, "steps": 4, "precision": "fp32"},
        output={"path": str(tmp_path / "run")},
    )
    check_planned_run(job, "1400MiB")
