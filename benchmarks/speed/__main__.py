"""Our speed beside TRL's and Trainer's, and what Ray costs: python -m benchmarks.speed DATA [PART ...]

DATA holds gsm8k/{train,test}.jsonl, tiny_shakespeare/input.txt and banking77/{train,test}.csv.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.speed.contest import Contest, Result
from benchmarks.speed.watching import watch
from benchmarks.speed.workloads import WORKLOADS
from orchestrator.models.loading import DTYPES
from orchestrator.spec.units import GIB

HEADER = """| Workload | Trainer | Setting | Tokens/s | Of the limit | Peak GiB | First step, s | Evaluation loss |
|---|---|---|--:|--:|--:|--:|--:|"""


def matmul_limit(dtype: torch.dtype) -> float:
    """Operations a second, in the quickest of ten large products."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def alternating(rounds: int, *ways: Callable[[], Result]) -> list[Result]:
    """The medians of each. Every other round goes backwards, so that a drift of the machine hits all alike."""
    results: list[list[Result]] = [[] for _ in ways]
    for number in range(rounds):
        for way, own in list(zip(ways, results, strict=True))[:: -1 if number % 2 else 1]:
            own.append(way())
            print(f"  {own[-1]}", file=sys.stderr, flush=True)
    columns = ([*zip(*own, strict=True)] for own in results)
    return [Result(*map(statistics.median, figures[:3]), figures[3][0], figures[4][0]) for figures in columns]


def compare(name: str, contest: Contest, rounds: int) -> None:
    limit, best = matmul_limit(DTYPES[contest.job.train.precision]), contest.best_setting()
    ours, tuned = alternating(rounds, contest.ours, lambda: contest.theirs(best))
    defaults, flops = contest.theirs({}, steps=max(2, contest.job.train.steps // 2)), contest.flops_a_token()
    for trainer, result in (("ours", ours), (contest.peer, tuned), (contest.peer, defaults)):
        speed, peak, first, loss, setting = result
        figures = f"{speed:.0f} | {speed * flops / limit:.0%} | {peak / GIB:.2f} | {first:.0f}"
        print(f"| {name} | {trainer} | {setting} | {figures} | {f'{loss:.4f}' if loss else ''} |")
    over_tuned, over_defaults = (ours.tokens_per_second / it.tokens_per_second for it in (tuned, defaults))
    print(f"{name}: {over_tuned:.2f} × tuned, {over_defaults:.2f} × defaults; limit {limit / 1e9:.0f} GFLOP/s")


def cost_of_ray(contest: Contest, rounds: int, scratch: Path) -> None:
    keys = {"data.eval": None}  # the bare script does not evaluate either
    ray, plain = alternating(rounds, lambda: contest.ours(keys), lambda: contest.ours(keys, ("--no-ray",)))
    print(f"A step through Ray: {plain.tokens_per_second / ray.tokens_per_second:.2f} × one with --no-ray")
    command = [sys.executable, "-m", "benchmarks.speed.bare", contest.job.model.path, str(file := scratch / "bare")]
    ours, bare = ray.first_step_seconds, watch(command, file).step_ends[0]
    print(f"First step: {ours:.0f} s, and {bare:.0f} s for a bare TorchTrainer: {ours / bare:.2f} ×")


def ten_times_the_steps(contest: Contest) -> None:
    steps = contest.job.train.steps
    contest.ours({"train.steps": 10 * steps, "data.eval": None})
    first, last = contest.metrics[1:steps], contest.metrics[1 - steps :]
    early, late = (sum(it["seconds"] for it in part) / sum(it["tokens"] for it in part) for part in (first, last))
    memory = last[-1]["peak_memory_bytes"] / first[-1]["peak_memory_bytes"]
    print(f"At step {10 * steps}, against step {steps}: {late / early:.2f} × the time, {memory:.2f} × the memory")


def sharded(contest: Contest, rounds: int) -> None:
    if torch.cuda.device_count() == 1:
        print("ZeRO-3 is left out, as it needs two GPUs or none.")
        return
    keys = {"resources.workers": 2, "plan.zero": 3, "data.eval": None}
    setting = {"rows": contest.job.train.batch_size // 2, "zero_3": True}
    ours, theirs = alternating(rounds, lambda: contest.ours(keys), lambda: contest.theirs(setting))
    for trainer, result in (("ours", ours), ("Trainer", theirs)):
        figures = f"{result.tokens_per_second:.0f} | | {result.peak_bytes / GIB:.2f} | {result.first_step_seconds:.0f}"
        print(f"| zero3 | {trainer} | {result.setting} | {figures} | |")
    speed, memory = ours.tokens_per_second / theirs.tokens_per_second, ours.peak_bytes / theirs.peak_bytes
    print(f"Two ZeRO-3 workers: {speed:.2f} × Trainer's speed, in {memory:.2f} × its memory")


def main() -> None:
    parts = [*WORKLOADS, "ray", "long", "zero3"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is no folder")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(HEADER)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            workload = WORKLOADS[{"ray": "classification", "long": "classification", "zero3": "gpt2"}.get(part, part)]
            contest = Contest(workload, arguments.data.resolve(), Path(scratch))
            match part:
                case "ray":
                    cost_of_ray(contest, arguments.rounds, Path(scratch))
                case "long":
                    ten_times_the_steps(contest)
                case "zero3":
                    sharded(contest, arguments.rounds)
                case _:
                    compare(part, contest, arguments.rounds)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
