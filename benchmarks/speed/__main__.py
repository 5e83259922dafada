"""Our speed beside TRL's and Trainer's, and what Ray costs: python -m benchmarks.speed DATA [PART ...]

DATA holds gsm8k/{train,test}.jsonl, tiny_shakespeare/input.txt and banking77/{train,test}.csv.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contest import Contest, Result
from benchmarks.speed.watching import watch
from benchmarks.speed.workloads import WORKLOADS
from orchestrator.spec.units import GIB

HEADER = """| Workload | Trainer | Setting | Tokens/s | Peak GiB | First step, s | Evaluation loss |
|---|---|---|--:|--:|--:|--:|"""


def alternating(rounds: int, *ways: Callable[[], Any]) -> list[list[Any]]:
    """Gives the results of each way. Every other round goes backwards, so that the machine's drift hits all alike."""
    results: list[list[Any]] = [[] for _ in ways]
    for number in range(rounds):
        for way, own in list(zip(ways, results, strict=True))[:: -1 if number % 2 else 1]:
            own.append(way())
            print(f"  {own[-1]}", file=sys.stderr, flush=True)
    return results


def ratio(figure: str, ours: list[Result], theirs: list[Result]) -> str:
    """Gives the median over the rounds, with the lowest and the highest."""
    ratios = [getattr(own, figure) / getattr(other, figure) for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} × ({min(ratios):.2f} to {max(ratios):.2f})"


def print_row(name: str, trainer: str, results: list[Result]) -> None:
    speeds = ", ".join(f"{result.tokens_per_second:.0f}" for result in results)
    peak = statistics.median(result.peak_bytes for result in results) / GIB
    first = statistics.median(result.first_step_seconds for result in results)
    loss = f"{results[0].loss:.4f}" if results[0].loss else ""
    print(f"| {name} | {trainer} | {results[0].setting} | {speeds} | {peak:.2f} | {first:.0f} | {loss} |")


def print_rivals(name: str, rival: str, ours: list[Result], theirs: list[Result]) -> None:
    print_row(name, "ours", ours)
    print_row(name, rival, theirs)
    speed, memory = (ratio(figure, ours, theirs) for figure in ("tokens_per_second", "peak_bytes"))
    print(f"{name}: {speed} the speed of {rival}, in {memory} the memory")


def compare(name: str, contest: Contest, rounds: int, with_defaults: bool) -> None:
    best = contest.best_setting()
    ours, tuned = alternating(rounds, contest.ours, lambda: contest.theirs(best))
    print_rivals(name, f"tuned {contest.peer}", ours, tuned)
    print(f"{name}: {contest.describe_data()}")
    if with_defaults:
        defaults = contest.theirs({}, steps=max(2, contest.job.train.steps // 2))
        print_rivals(name, f"{contest.peer}'s defaults", ours, [defaults] * rounds)


def against_unshared(name: str, contest: Contest, rounds: int) -> None:
    ours, unshared = alternating(rounds, contest.ours, lambda: contest.ours({"plan.share_prefixes": False}))
    print_rivals(name, "our unshared plan", ours, unshared)
    print(f"{name}: {contest.describe_data()}")


def cost_of_ray(contest: Contest, rounds: int, scratch: Path) -> None:
    keys = {"data.eval": None}  # the bare script does not evaluate either

    def bare() -> Result:
        (file := scratch / "bare").unlink(missing_ok=True)
        watched = watch([sys.executable, "-m", "benchmarks.speed.bare", contest.job.model.path, str(file)], file)
        return Result(0, watched.peak_rss, watched.step_ends[0], None, "a bare TorchTrainer")

    plain, ray, least = alternating(rounds, lambda: contest.ours(keys, ("--no-ray",)), lambda: contest.ours(keys), bare)
    print(f"A step through Ray takes {ratio('tokens_per_second', plain, ray)} one with --no-ray")
    seconds = [statistics.median(result.first_step_seconds for result in results) for results in (ray, least)]
    print(f"The first step takes {ratio('first_step_seconds', ray, least)} a bare TorchTrainer's: {seconds} s")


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
    print_rivals("zero3", "Trainer", ours, theirs)


def main() -> None:
    parts = [*WORKLOADS, "ray", "long", "zero3"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--defaults", action="store_true", help="also run the peer once with its default settings")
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
                case "choices":
                    against_unshared(part, contest, arguments.rounds)
                case _:
                    compare(part, contest, arguments.rounds, arguments.defaults)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
