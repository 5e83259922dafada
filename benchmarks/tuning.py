"""`tune` against an exhaustive grid, under a real memory cap: python -m benchmarks.tuning GSM8K_TRAIN.jsonl

The grid is every micro-batch size that the planner knows, with no, half and full recomputation. It is measured after
the search, in workers of its own, and so is the plan that the search chose.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from queue import SimpleQueue

import numpy as np

import orchestrator
from orchestrator import Job
from orchestrator.cluster.ray.tuner import Ended
from orchestrator.report.search import describe_tuning
from orchestrator.runtime.autotune.tune_job import prepared_search
from orchestrator.runtime.context import verb_context
from orchestrator.runtime.request import checked_request
from orchestrator.spec.events import Measured
from orchestrator.spec.units import format_bytes
from tests.support.command import curve


def make_job(rows, cap, folder):
    return Job(
        task="sft",
        model={"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        adapter="lora",
        data={
            "train": {"path": rows, "limit": 32},
            "prompt": "Question: {question}\nAnswer:",
            "completion": " {answer}",
        },
        train={"batch_size": 8, "steps": 4, "precision": "fp32"},
        resources={"device_memory": cap},
        output={"path": str(folder / "tuned")},
    )


def measure(workers, plan):
    """None if it does not fit."""
    events, measured = SimpleQueue(), None
    workers.begin(plan, events.put)
    while not isinstance(event := events.get(), Ended):
        measured = event if isinstance(event, Measured) else measured
    result = f"{measured.tokens_per_second:.0f} | {format_bytes(measured.peak_memory_bytes)}" if measured else "- | -"
    row = f"| {plan.micro_batch} | {plan.micro_batch_tokens} | {plan.recompute} | {result} |"
    print(row, file=sys.__stdout__, flush=True)  # while Ray is connected, `sys.stdout` goes to the log
    assert measured or "out of memory" in event.failure.message, event.failure.message
    return measured and measured.tokens_per_second


def measure_grid(job, chosen):
    print("| Micro-batch | Tokens | Recompute | Tokens/s | Memory |\n|--:|--:|--:|--:|--:|")
    with verb_context() as context, prepared_search(checked_request(job, None, True, None), context) as search:
        plans = {plan for plan in search.climber.problem.candidates if plan.recompute in (0, 0.5, 1)} | {chosen}
        workers = search.trial_workers()
        speeds = {plan: measure(workers, plan) for plan in sorted(plans, key=search.climber.predicted_bytes)}
        workers.close()
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("--cap", default="2500MiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = make_job(arguments.rows, arguments.cap, Path(scratch))
        tuning = orchestrator.tune(job, quiet=True)
        print(describe_tuning(tuning), flush=True)
        speeds = measure_grid(job, tuning.plan)
        best = max(filter(None, speeds.values()))
        (guess,) = (speed for plan, speed in speeds.items() if (plan.micro_batch, plan.recompute) == (1, 1))
        print(
            f"{len(tuning.trials)} trials for a grid of {len(speeds)}. Of the best speed, {best:.0f} tokens/s, the "
            f"chosen plan has {speeds[tuning.plan] / best:.2f} and the usual guess {guess / best:.2f}.",
            flush=True,
        )
        tuned = orchestrator.run(job, quiet=True)
        plain = {"resources": None, "plan.micro_batch": 1, "output.path": f"{scratch}/plain"}
        ours, expected = (
            np.array(curve(run.metrics)) for run in (tuned, orchestrator.run(job.replace(plain), ray=False, quiet=True))
        )
        assert orchestrator.Plan(**tuned.summary["plan"]) == tuning.plan
        print(
            f"The run: {len(tuned.summary['recoveries'])} recoveries, "
            f"{format_bytes(tuned.summary['peak_memory_bytes'])}, "
            f"within {abs(ours / expected - 1).max():.1e} of the curve at micro-batch 1."
        )


if __name__ == "__main__":
    main()
