"""A job with no plan, planned for this machine and trained for a few steps by the engine's own workers."""

import json
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import multiprocessing

from benchmarks.gpu_check.case import SMALL, device
from orchestrator import Job, Plan
from orchestrator.cluster.probe import local_hardware
from orchestrator.data.resolved import ResolvedJob
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.ranks import join_on_this_node
from orchestrator.engine.worker import train_worker
from orchestrator.planner.choose import choose_plan
from orchestrator.planner.gpus import find_card
from orchestrator.planner.overhead import gpu_runtime
from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.events import Event, Notice, Stepped, ignore
from orchestrator.tasks.prepare import encode, with_keys_from_data

STEPS = 4
"""The first is not timed."""
_SMALL_CAP = "1GiB"


class _EnoughError(Exception):
    """Ends a worker before it would save a model of many gigabytes."""


def has_the_memory_of(card: str) -> bool:
    """Cards of one name differ a little in what they report."""
    return SMALL or find_card(card)[0].device.memory_bytes <= 1.02 * torch.cuda.get_device_properties(0).total_memory


def train_on_card(job: Job, card: str, folder: Path, workers: int = 1) -> Iterator[dict[str, Any]]:
    """Yields the prediction for a run that is capped to this card's memory, and then what was measured beside it."""
    runtime = gpu_runtime(Plan(workers=workers, micro_batch=1, micro_batch_tokens=1))
    cap = _SMALL_CAP if SMALL else find_card(card)[0].device.memory_bytes - runtime
    job = job.replace({"resources.device_memory": cap})
    assignment, predicted = planned(job, workers)
    result = {"cap_bytes": job.resources.device_memory, "plan": assignment.plan, "predicted": predicted}
    yield result
    figures = measured(assignment, folder)
    errors = {key: predicted[key] / figures[key] - 1 for key in predicted}
    summary = f"Predicted memory {errors['memory_bytes']:+.1%}, step time {errors['step_seconds']:+.0%}."
    status = "passed" if all(map(math.isfinite, figures["losses"])) else "failed"
    yield result | {"status": status, "summary": summary, "measured": figures, "errors": errors}


def planned(job: Job, workers: int = 1) -> tuple[Assignment, dict[str, Any]]:
    """Gives the assignment, and what the planner predicts for it."""
    job = with_keys_from_data(job, ignore).with_defaults()
    resolved, hardware = ResolvedJob(job, encode(job, ignore)), local_hardware()
    choice = choose_plan(resolved, hardware, workers)
    seconds = PlanningProblem(resolved, hardware, workers).timing.step_seconds(choice.plan)
    return Assignment(resolved, choice.plan), {"memory_bytes": choice.predicted_memory_bytes, "step_seconds": seconds}


def measured(assignment: Assignment, folder: Path) -> dict[str, Any]:
    multiprocessing.spawn(_train, (assignment, device().type, folder), assignment.plan.workers)
    steps, notices = json.loads((folder / "steps.json").read_text())
    timed = steps[1:]
    return {
        "memory_bytes": max(step["peak_memory_bytes"] for step in steps),
        "step_seconds": statistics.median(step["seconds"] for step in timed),
        "tokens_per_second": sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed),
        "losses": [step["loss"] for step in steps],
        "gradient_norms": [step["grad_norm"] for step in steps],
        "notices": notices,
    }


def _train(rank: int, assignment: Assignment, kind: str, folder: Path) -> None:
    own, plan = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu"), assignment.plan
    if kind == "cuda":
        torch.cuda.set_device(own)
    if plan.zero or plan.workers > 1:
        join_on_this_node(folder / "meeting", own, rank, plan.workers, timeout=300)
    steps, notices = [], []

    def listen(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event.message)
        if isinstance(event, Stepped):
            steps.append(event.model_dump())
        if len(steps) == assignment.job.train.steps:
            (folder / "steps.json").write_text(json.dumps([steps, notices]))
            if plan.workers == 1:  # only rank 0 hears of steps, so several have to run to their end together
                raise _EnoughError

    with suppress(_EnoughError):
        train_worker(assignment, own, listen)
