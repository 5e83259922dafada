"""Runs functions on real gloo ranks, without Ray. Libraries are imported once, and the ranks forked from that."""

import gc
import itertools
import multiprocessing
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from orchestrator import OrchestratorError, Plan
from orchestrator.cluster.in_process import InProcessLauncher
from orchestrator.data.resolved import ResolvedJob
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.ranks import join_on_this_node
from orchestrator.engine.worker import train_worker
from orchestrator.spec.events import Evaluated, ShareWritten, Stepped
from orchestrator.storage.run_folder import RunFolder
from orchestrator.tasks.prepare import encode, with_keys_from_data

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.support.ranks", "orchestrator.engine.backends.zero"])


def on_ranks(workers, function, *arguments, device="cpu"):
    """What `function(device, *arguments)` gives on each rank."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(workers, _PROCESSES) as pool:
        calls = [pool.submit(_as_rank, rank, workers, scratch, device, function, arguments) for rank in range(workers)]
        return [call.result() for call in calls]


def _as_rank(rank, workers, scratch, kind, function, arguments):
    torch.set_num_threads(1)
    gc.freeze()  # DeepSpeed collects garbage often, and would walk through all that was imported
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    join_on_this_node(Path(scratch, "meeting"), device, rank, workers, timeout=120)
    return function(device, *arguments)


@dataclass
class Outcome:
    assignment: Assignment
    events: list
    error: Exception | None = None

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def curve(self):
        """Losses, then gradient norms."""
        assert self.error is None, self.error
        return [step.loss for step in self.of(Stepped)] + [step.grad_norm for step in self.of(Stepped)]

    @property
    def eval_losses(self):
        return [evaluation.loss for evaluation in self.of(Evaluated)]


def assign(job, **plan):
    plan = Plan(**{"micro_batch": 64, "micro_batch_tokens": 2**16, **plan})
    job = with_keys_from_data(job, lambda event: None)
    return Assignment(ResolvedJob(job.with_defaults(), encode(job, lambda event: None)), plan)


def train_all(assignments, device="cpu"):
    """The outcome of each assignment in a mapping, with one launch for each number of workers."""
    outcomes = {}
    for workers in sorted({assignment.plan.workers for assignment in assignments.values()}):
        chosen = {key: assignment for key, assignment in assignments.items() if assignment.plan.workers == workers}
        by_rank = on_ranks(workers, _train_each, list(chosen.values()), device=device)
        for key, (first, *others) in zip(chosen, zip(*by_rank, strict=True), strict=True):
            first.events += [event for other in others for event in other.events]
            outcomes[key] = first
    return outcomes


def _train_each(device, assignments):
    return [train_here(assignment, device) for assignment in assignments]


def train_here(assignment, device=None):
    outcome = Outcome(assignment, [])
    try:
        train_worker(assignment, device or torch.device("cpu"), outcome.events.append)
    except OrchestratorError as error:
        outcome.error = error
    except Exception:  # fails its own case, and lets the others of the launch go on
        outcome.error = AssertionError(traceback.format_exc())
    return outcome


def checkpoint_of(outcome, step):
    """Commits the shares that the ranks wrote, as the driver would."""
    shares = [share for share in outcome.of(ShareWritten) if share.progress.step == step]
    assert len(shares) == outcome.assignment.plan.workers, outcome.error
    checkpoints = RunFolder(outcome.assignment.job.output.path).checkpoints
    checkpoints.commit(shares[0].progress, [file for share in shares for file in share.files])
    return checkpoints.open(step, InProcessLauncher().check)


def stored_state(checkpoint, kind):
    """Whole flat tensors by name, read with the safetensors library."""
    pieces = sorted(
        (name, start, load_file(str(checkpoint.folder / file.name))[f"{name}/{kind}"].tolist())
        for file in checkpoint.manifest.files
        for name, (start, _) in file.slices.items()
    )
    by_name = itertools.groupby(pieces, key=lambda piece: piece[0])
    return {name: torch.tensor([value for *_, values in parts for value in values]) for name, parts in by_name}
