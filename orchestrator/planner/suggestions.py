"""The smallest changes with which a job would fit. Each is checked by planning the changed job."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.data.examples import Sizes
from orchestrator.data.resolved import ResolvedJob
from orchestrator.planner.gpus import CARDS
from orchestrator.planner.machines import Machines
from orchestrator.planner.precision import settle_precision
from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.answer import Suggestion
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import ignore
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.units import GIB, MIB

_MOST_WORKERS, _MOST_CPU_WORKERS = 512, 16
_LENGTHS = sorted(size * 2**power for size in (2, 3) for power in range(4, 24))
_HOST_GIB = sorted(size * 2**power for size in (2, 3) for power in range(1, 12))

Candidate = tuple[Suggestion, PlanningProblem]


def suggestions(
    problem: PlanningProblem, machines: Machines | None = None, auto_precision: bool = False
) -> list[Suggestion]:
    """`machines` is what the hardware was made from, if it was described; then the changes to it come with flags."""
    advisor = _Advisor(problem, machines, auto_precision)
    kinds: list[Callable[[], Iterable[Candidate]]] = [
        advisor.without_pins,
        advisor.higher_limits,
        advisor.more_host_memory,
        advisor.more_workers,
        advisor.larger_gpus,
        advisor.half_precision,
        advisor.adapter,
        advisor.quantization,
        advisor.shorter_length,
    ]
    found = (next((advice for advice, changed in kind() if _fits(changed)), None) for kind in kinds)
    return [advice for advice in found if advice]


def _fits(problem: PlanningProblem) -> bool:
    try:
        return problem.anything_fits()
    except JobError:  # the change does not suit this model, or these pins
        return False


class _Advisor:
    """Each method gives changes of one kind, smallest first."""

    def __init__(self, problem: PlanningProblem, machines: Machines | None, auto_precision: bool) -> None:
        self._now, self._job, self._machines, self._auto_precision = problem, problem.job, machines, auto_precision
        self._demands = [problem.demands(plan) for plan in problem.leanest]

    def without_pins(self) -> Iterator[Candidate]:
        pinned = [f"plan.{key}" for key in self._job.plan.model_dump(exclude_none=True)]
        for keys in (*([key] for key in pinned), *[pinned] * (len(pinned) > 1)):
            yield self._with_keys(f"leave {', '.join(keys)} to the planner", dict.fromkeys(keys), same_result=True)

    def higher_limits(self) -> Iterator[Candidate]:
        for demands in sorted(self._demands, key=lambda demands: demands.tightest.fill):
            exceeded = [demand for demand in demands if demand.fill > 1 and demand.is_set_by_job]
            if sizes := {str(demand.limit): _rounded_up(demand.needed) for demand in exceeded}:
                yield self._with_keys(f"allow {' and '.join(sizes.values())}", sizes, same_result=True)

    def more_host_memory(self) -> Iterator[Candidate]:
        on_cpu = self._now.hardware.kind == "cpu"
        needs = [it.host.needed for it in self._demands if it.host.limit == "host" and (on_cpu or it.device.fill <= 1)]
        for gib in [gib for gib in _HOST_GIB if needs and gib * GIB >= min(needs)][:1]:
            text = f"have {gib} GiB of RAM on each node"
            if self._machines:
                yield self._on(text, replace(self._machines, host_memory=gib * GIB))
            else:
                hardware = self._now.hardware.with_host_memory(gib * GIB)
                yield Suggestion(text=text), replace(self._now, hardware=hardware)

    def more_workers(self) -> Iterator[Candidate]:
        """More nodes like the present ones, once those are full."""
        hardware = self._now.hardware
        most = _MOST_CPU_WORKERS if hardware.kind == "cpu" else _MOST_WORKERS
        for times in (2**power for power in range(1, (most // self._now.workers).bit_length())):
            workers = self._now.workers * times
            if machines := self._machines:
                nodes = machines.nodes * times
                yield self._on(
                    f"use {workers} GPUs on {nodes} such nodes", replace(machines, gpus=workers, nodes=nodes)
                )
                continue
            copies = 1 if hardware.kind == "cpu" else math.ceil(workers / hardware.slots)
            text = f"use {workers} workers" + (f" on {copies * len(hardware.nodes)} such nodes" if copies > 1 else "")
            advice = Suggestion(text=text, overrides={"resources.workers": workers})
            yield advice, replace(self._now, hardware=Hardware(nodes=hardware.nodes * copies), workers=workers)

    def larger_gpus(self) -> Iterator[Candidate]:
        """In such a machine as usually has them."""
        present, workers = self._now.hardware.smallest_device, self._now.workers
        for card in (card for card in CARDS if card.device.memory_bytes > present.memory_bytes):
            if present.kind != "cpu":
                machines = Machines.usual(card, workers, self._machines.nodes if self._machines else None)
                memory = max(machines.host_memory, *(node.host_memory_bytes for node in self._now.hardware.nodes))
                text = f"use {workers} × {card.name}, with {memory / GIB:.0f} GiB of RAM on each node"
                yield self._on(text, replace(machines, host_memory=memory))

    def half_precision(self) -> Iterator[Candidate]:
        if self._job.train.precision == "fp32" and all(node.device.bf16 for node in self._now.hardware.nodes):
            yield self._with_keys("train in bf16", {"train.precision": "bf16"})

    def adapter(self) -> Iterator[Candidate]:
        if not self._job.adapter:
            yield self._with_keys("train a LoRA adapter", {"adapter": "lora"})

    def quantization(self) -> Iterator[Candidate]:
        if self._job.adapter and self._job.model.quantization == "none":
            yield self._with_keys("keep the frozen weights in 4 bits", {"model.quantization": "nf4"})
        elif not self._job.adapter:
            keys = {"adapter": "lora", "model.quantization": "nf4"}
            yield self._with_keys("train a LoRA adapter over 4-bit weights", keys)

    def shorter_length(self) -> Iterator[Candidate]:
        """The longest that fits, as that loses least."""
        longest = max(int(_longer_side(sizes).max()) for sizes in (self._now.sizes, *self._now.eval_sizes))
        lengths = [length for length in _LENGTHS if length < longest]
        if not lengths or not _fits(self._cut_to(lengths[0])):
            return
        first_too_long = bisect_left(lengths, True, lo=1, key=lambda length: not _fits(self._cut_to(length)))
        length = lengths[first_too_long - 1]
        text, overrides = self._what_a_cut_loses(length), self._keys_for(length)
        yield Suggestion(text=text, overrides=overrides, changes_what_is_learned=True), self._cut_to(length)

    def _keys_for(self, length: int) -> dict[str, Any]:
        if self._job.data.overlong == "error":  # the length alone would have the long rows refused
            return {"data.max_length": length, "data.overlong": "truncate"}
        return {"data.max_length": length}

    def _cut_to(self, length: int) -> PlanningProblem:
        cut = [sizes.cut(length) for sizes in (self._now.sizes, *self._now.eval_sizes)]
        return replace(self._now, resolved=ResolvedJob(self._job.replace(self._keys_for(length)), None, cut))

    def _what_a_cut_loses(self, length: int) -> str:
        if self._job.task.type == "text":
            return f"train on blocks of {length:,} tokens, which loses no text but the context beyond a block"
        drops = self._job.data.overlong == "drop"
        change = f"{'drop examples over' if drops else 'cut examples at'} {length:,} tokens"
        if self._now.sizes.example_at is None:  # the lengths are only assumed
            return change
        losses = [
            _loss_by_cutting([self._now.sizes], "training", length, drops),
            _loss_by_cutting(self._now.eval_sizes, "evaluation", length, drops),
        ]
        return f"{change}, which {' and '.join(filter(None, losses))}"

    def _with_keys(self, text: str, overrides: dict[str, Any], same_result: bool = False) -> Candidate:
        advice = Suggestion(text=text, overrides=overrides, changes_what_is_learned=not same_result)
        return advice, self._now.with_job(self._job.replace(overrides).with_defaults())

    def _on(self, text: str, machines: Machines) -> Candidate:
        job, hardware = self._job, machines.hardware
        if self._auto_precision:
            asked = job.replace({"train.precision": "auto"})
            precision = settle_precision(asked, self._now.forecaster.traced_model.config, hardware, ignore)
            job = job.replace({"train.precision": precision})
        flags = {
            "gpu": machines.card.name,
            "gpus": machines.gpus,
            "nodes": machines.nodes,
            "host_memory": _rounded_up(machines.host_memory),
        }
        changed = replace(self._now.with_job(job), hardware=hardware, workers=machines.gpus)
        if (ceiling := changed.proven_ceiling) is not None:
            growth = hardware.smallest_device.memory_bytes - self._now.hardware.smallest_device.memory_bytes
            changed = replace(changed, proven_ceiling=ceiling + growth)
        return Suggestion(text=text, hardware=flags), changed


def _longer_side(sizes: Sizes) -> np.ndarray:
    """Of each example, the tokens that `data.max_length` is held against."""
    return np.maximum(*sizes.of_one_sequence())


def _loss_by_cutting(sets: Sequence[Sizes], role: str, length: int, drops: bool) -> str | None:
    affected = lost = 0
    for sizes in sets:
        is_longer = _longer_side(sizes) > length
        kept = 0 if drops else np.minimum(sizes.cut(length).unpadded, sizes.unpadded)
        affected += int(is_longer.sum())
        lost += int((sizes.unpadded - kept)[is_longer].sum())
    if not affected:
        return None
    examples, tokens = sum(map(len, sets)), sum(int(sizes.unpadded.sum()) for sizes in sets)
    share = f"{lost:,} of {tokens:,} {role} tokens"
    return f"takes {'' if drops else 'at least '}{share}, from {affected:,} of {examples:,} examples"


def _rounded_up(size: int) -> str:
    return f"{math.ceil(10 * size / GIB) / 10:g}GiB" if size >= GIB else f"{math.ceil(size / MIB)}MiB"
