"""A job with no plan, planned for this machine and trained for a few steps by the engine's own workers."""

import json
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import multiprocessing

from benchmarks.gpu_check.case import device
from orchestrator import Job
from orchestrator.cluster.probe import local_hardware
from orchestrator.data.resolved import ResolvedJob
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.ranks import join_on_this_node
from orchestrator.engine.worker import train_worker
from orchestrator.planner.choose import choose_plan
from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.events import Event, Notice, Stepped, ignore
from orchestrator.tasks.prepare import encode, with_keys_from_data

STEPS = 4
"""The first is not timed."""


class _EnoughError(Exception):
    """Ends a worker before it would save a model of many gigabytes."""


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
        if len(steps) == STEPS:
            (folder / "steps.json").write_text(json.dumps([steps, notices]))
            if plan.workers == 1:  # only rank 0 hears of steps, so several have to run to their end together
                raise _EnoughError

    with suppress(_EnoughError):
        train_worker(assignment, own, listen)
