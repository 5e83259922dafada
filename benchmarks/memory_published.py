"""Predicted against published GPU memory: python -m benchmarks.memory_published ROWS.jsonl [--architectures DIR]

Those runs used other trainers. So `plan`'s own code, with every key fixed, is given a model that takes such a
trainer's step. Then `plan` is asked, with nothing fixed, about each set-up that was published as fitting.

A row is a JSON object with `id`, `architecture` (a folder with a config), `method`, `rank`, `targets`, `precision`,
`optimizer`, `gpu`, `gpu_gib`, `gpus`, `sharding`, `offload`, `micro_batch`, `seq_len`, `seq_len_is_cap`, `target_len`,
`activation_checkpointing`, `attention`, `chunked_loss`, `compile`, `metric`, `value_gib`, `outcome`, `framework` and
`note`.
"""

import argparse
import itertools
import json
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import orchestrator
from orchestrator import Job, OrchestratorError
from orchestrator.commands.plan import longest_sizes
from orchestrator.data.resolved import ResolvedJob
from orchestrator.planner.answer import memory_of
from orchestrator.planner.gpus import find_card
from orchestrator.planner.machines import Machines
from orchestrator.planner.overhead import GPU_ERROR
from orchestrator.planner.problem import PlanningProblem
from orchestrator.planner.traced_model import Shape, TracedModel
from orchestrator.spec.answer import Memory
from orchestrator.spec.plan import LongContext
from orchestrator.spec.units import GIB, format_bytes

Row = dict[str, Any]

_NEEDED = ("metric", "precision", "optimizer", "micro_batch", "seq_len", "activation_checkpointing", "offload")
_AMPLE_RAM = 2048 * GIB


def why_left_out(row: Row) -> str | None:
    """Goes by a row's settings alone, never by its figure."""
    if row["metric"] == "outcome":
        return "gives an outcome, and no figure"
    if unknown := [key for key in _NEEDED if row[key] is None]:
        return f"does not state its {', '.join(unknown)}"
    unlike = {
        "torch.compile": row["compile"],
        "a chunked loss": row["chunked_loss"],
        "activation offload": row["offload"] == "activations",
        "eager attention": row["attention"] == "eager",
        f"the optimizer {row['optimizer']}": row["optimizer"] != "adamw",
    }
    features = [feature for feature, used in unlike.items() if used]
    return f"uses {', '.join(features)}, which a stock step does not" if features else None


def job_of(row: Row, architectures: Path) -> Job:
    adapter = None
    if row["method"] != "full":
        kind = "ia3" if row["method"] == "ia3" else "lora"
        adapter = {"type": kind, "targets": row["targets"], "rank": row["rank"]}
        if dropout := re.search(r"adapter dropout (\d\.\d+)", row["note"]):
            adapter["dropout"] = float(dropout[1])
    return Job(
        task="sft",
        model={
            "path": str(architectures / row["architecture"]),
            "quantization": "nf4" if row["method"] == "qlora" else "none",
        },
        adapter=adapter,
        data={"train": "absent.jsonl", "max_length": max(row["seq_len"], row["target_len"] or 0)},
        train={"precision": row["precision"].removesuffix("-mixed"), "batch_size": row["micro_batch"] * row["gpus"]},
        output={"path": "unused"},
    ).with_defaults()


def card_name(row: Row) -> str:
    return f"{row['gpu'].split(' ' + str(row['gpu_gib']))[0]} {row['gpu_gib']}GB" if row["gpu_gib"] else row["gpu"]


class StockModel(TracedModel):
    """A row's model, with its own trainer's loss, optimizer state and choice of what to recompute."""

    def __init__(self, job: Job, row: Row) -> None:
        super().__init__(job)
        self._row = row
        if not row["precision"].endswith("-mixed"):  # all state has the weights' own type
            size = self.inventory.itemsize
            moments = 2 * size * self.inventory.trained_elements
            self.inventory = replace(self.inventory, gradient_itemsize=size, master_itemsize=0, state_bytes=moments)
        if row["sharding"] == "fsdp":  # it reduces gradients as they come, and has no bucket for them
            self.inventory = replace(self.inventory, buffers=replace(self.inventory.buffers, reduce=1))
        if row["activation_checkpointing"] == "selective":
            self._network.recompute = partial(_recompute_selectively, self._layers)

    def _loss(self, shape: Shape, _setting: object) -> Callable[[], torch.Tensor]:
        model, tokens = self._network.model, torch.ones(len(shape), shape[0].length, dtype=torch.long)
        held = []  # a stock loop holds the output, and with it the logits, until the backward pass has ended

        def current_loss() -> torch.Tensor:
            held.append(model(input_ids=tokens, labels=tokens, use_cache=False))
            return held[-1].loss

        def loss_of_early_2024() -> torch.Tensor:
            """transformers then gave its logits in fp32, and shifted those and not the labels."""
            held.append(model(input_ids=tokens, use_cache=False).logits.float())
            return functional.cross_entropy(held[-1][:, :-1].contiguous().flatten(0, 1), tokens[:, 1:].flatten())

        return loss_of_early_2024 if "early 2024" in self._row["framework"] else current_loss


def predict(row: Row, architectures: Path) -> Memory:
    """What `plan` answers, with every key of the plan fixed to the row's settings."""
    job = job_of(row, architectures).replace({"plan": _fixed_settings_of(row)})
    machines = Machines.usual(find_card(card_name(row))[0], row["gpus"], host_memory=_AMPLE_RAM)
    problem = PlanningProblem(ResolvedJob(job, None, longest_sizes(job)), machines.hardware, row["gpus"])
    problem.forecaster.traced_model = StockModel(job, row)
    (plan,) = problem.candidates
    return memory_of(problem, plan)


def _fixed_settings_of(row: Row) -> dict[str, Any]:
    """FSDP counts as ZeRO-3 that prefetches on streams of its own."""
    is_sharded = row["sharding"] != "none"
    return {
        **LongContext()._asdict(),
        "zero": 3 if is_sharded else 0,
        "offload_optimizer": "cpu" if "optimizer" in row["offload"] else "none",
        "offload_parameters": "cpu" if "params" in row["offload"] else "none",
        "prefetch": is_sharded,
        "overlap": is_sharded,
        "keep_gathered": 0.0,
        "micro_batch": row["micro_batch"],
        "recompute": 0.0 if row["activation_checkpointing"] == "none" else 1.0,
        "packing": False,
        "share_prefixes": False,
        "kernels": "reference",
        "compile": False,
    }


def _recompute_selectively(layers: list[nn.Module], share: float) -> None:
    for layer in layers:
        vars(layer).pop("forward", None)
        if share:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=_selective_contexts)


def _selective_contexts() -> Any:
    """The usual policy by operation: attention is kept, and so is every other matrix product."""
    products = {False: itertools.count(), True: itertools.count()}

    def policy(context: Any, operation: Any, *_arguments: Any, **_options: Any) -> CheckpointPolicy:
        is_product = operation is torch.ops.aten.mm.default
        kept = next(products[context.is_recompute]) % 2 == 0 if is_product else "attention" in operation.name()
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def median_error(errors: Sequence[float]) -> float:
    return statistics.median(map(abs, errors))


class Error(NamedTuple):
    """Each is the prediction over the published figure, less 1."""

    plain: float
    with_margin: float


def print_errors(rows: list[Row], architectures: Path) -> list[Error]:
    print("| Row | Metric | Published, GiB | Predicted, GiB | Error | With the margin |\n|---|---|--:|--:|--:|--:|")
    errors, left_out = [], {}
    for row in rows:
        if reason := why_left_out(row):
            left_out.setdefault(reason, []).append(row["id"])
            continue
        memory = predict(row, architectures)
        if row["metric"] == "allocated":
            predicted, with_margin = memory.tensor_bytes, memory.tensor_bytes * (1 + GPU_ERROR)
        else:  # no run can reserve more than the card has
            spare = max(0, memory.device_limit_bytes - memory.device_bytes)
            predicted, with_margin = memory.capped_bytes, memory.capped_bytes + min(memory.margin_bytes, spare)
        errors.append(error := Error(*(size / GIB / row["value_gib"] - 1 for size in (predicted, with_margin))))
        name = row["id"] + (" (traced at its longest)" if row["seq_len_is_cap"] else "")
        figures = f"{row['value_gib']} | {predicted / GIB:.2f} | {error.plain:+.1%} | {error.with_margin:+.1%}"
        print(f"| {name} | {row['metric']} | {figures} |", flush=True)
    print()
    for title, column in zip(("Predicted", "With the margin"), zip(*errors, strict=True), strict=False):
        extremes = f"from {min(column):+.1%} to {max(column):+.1%}"
        print(f"{title}: {len(column)} rows, median error {median_error(column):.1%}, {extremes}.")
    print("\n| Left out | Because it |\n|---|---|")
    for reason, names in left_out.items():
        print(f"| {', '.join(names)} | {reason} |")
    return errors


def print_plans(rows: list[Row], architectures: Path) -> list[str]:
    """Gives the rows without a plan. A figure is a fit too.

    Rows do not state the host's RAM. Where the usual amount is all that is lacking, more is taken, and that is said.
    """
    unplanned = []
    print("\n| Published as fitting | `plan` finds | Device | Host |\n|---|---|--:|--:|")
    plan = cache(lambda job, gpu, gpus, **ram: orchestrator.plan(Job(**json.loads(job)), gpu=gpu, gpus=gpus, **ram))
    for row in rows:
        if row["outcome"] == "oom":
            continue
        stated = {key: value for key, value in row.items() if value is not None}
        filled = row | {"precision": "auto", "micro_batch": 1, "seq_len": 512} | stated
        try:
            job = job_of(filled, architectures).model_dump_json(exclude_unset=True)
            answer = plan(job, card_name(row), row["gpus"])
        except OrchestratorError as error:
            print(f"| {row['id']} | **refused**: {error} | | |")
            unplanned.append(row["id"])
            continue
        sizes = [it.hardware["host_memory"] for it in answer.suggestions if it.text.startswith("have ")]
        more_ram = {"host_memory": sizes[0]} if sizes else {}
        answer = plan(job, card_name(row), row["gpus"], **more_ram)
        found = answer.plan.describe() if answer.fits else f"**nothing**: {answer.reason}"
        found += "".join(f", **given {size} of RAM**" for size in more_ram.values())
        device, host = map(format_bytes, (answer.memory.device_bytes, answer.memory.host_bytes))
        print(f"| {row['id']} | {found} | {device} | {host} |", flush=True)
        unplanned += [] if answer.fits else [row["id"]]
    return unplanned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--architectures", type=Path, help="a folder for each config; default: beside the rows")
    parser.add_argument("--only", choices=["errors", "plans"])
    arguments = parser.parse_args()
    rows = read_rows(arguments.rows)
    architectures = (arguments.architectures or arguments.rows.parent / "architectures").absolute()
    if arguments.only != "plans":
        print_errors(rows, architectures)
    if arguments.only != "errors":
        print_plans(rows, architectures)


if __name__ == "__main__":
    main()
