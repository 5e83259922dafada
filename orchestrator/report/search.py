"""The results of `tune` and `sweep`, as tables."""

from collections.abc import Sequence
from typing import Any

from orchestrator.spec.tuning import Tuning
from orchestrator.spec.units import format_bytes, format_seconds
from orchestrator.storage.sweep import Sweep


def describe_tuning(tuning: Tuning) -> str:
    rows = [
        [
            "*" if trial.plan == tuning.plan else "",
            trial.plan.describe_methods(),
            trial.plan.micro_batch,
            f"{trial.plan.micro_batch_tokens:,}",
            "yes" if trial.fits else "no",
            *(size and format_bytes(size) for size in (trial.predicted_memory_bytes, trial.peak_memory_bytes)),
            trial.tokens_per_second and f"{trial.tokens_per_second:,.0f}",
        ]
        for trial in tuning.trials
    ]
    lines = [
        _table(["", "Plan", "Examples", "Tokens", "Fits", "Predicted", "Measured", "Tokens/s"], rows),
        f"\nMeasured {len(tuning.trials)} of {tuning.valid_plans} valid plans in {format_seconds(tuning.seconds)}, "
        f"each within {format_bytes(tuning.memory_limit_bytes)}. Model loads: {tuning.model_loads}.",
        *["The time ran out first, so a larger budget may find a faster plan."] * (not tuning.complete),
        f"Runs of this job on this hardware use: {tuning.plan.describe()}",
    ]
    return "\n".join(lines)


def describe_sweep(sweep: Sweep) -> str:
    summary = sweep.summary
    trials, best = summary["trials"], summary["best"]
    columns = [name for name in trials[0] if name not in ("path", "error")]
    rows = [["*" if trial["path"] == best else "", *(trial[name] for name in columns)] for trial in trials]
    facts = {"Sweep": summary["status"], "Best run": best, "Best job": summary["best_job"]}
    return "\n".join([_table(["", *columns], rows), "", *(f"{name}: {fact}" for name, fact in facts.items() if fact)])


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
