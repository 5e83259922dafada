"""Where a run stands, in a few lines."""

import textwrap
from collections.abc import Iterator
from typing import Any

from orchestrator.commands.submit.submission import Submission
from orchestrator.data.rows import printable_lines
from orchestrator.report.scores import before_and_after, class_lines
from orchestrator.report.terminal import describe_recovery
from orchestrator.spec.events import Recovered
from orchestrator.spec.units import format_bytes
from orchestrator.storage.location import Location
from orchestrator.storage.run import Run
from orchestrator.storage.run_folder import REPORT_FILE

_MOST_CHARACTERS = 300
_MOST_SAMPLES = 10
_LAST_LINES = 8


def describe_run(run: Run, *, watched: bool = False) -> str:
    """Whoever has `watched` it is shown the samples; anyone else, the recoveries that they missed."""
    summary = run.summary
    recoveries = (describe_recovery(Recovered(**recovery)) for recovery in summary["recoveries"])
    lines = [*_sample_lines(summary), *_figure_lines(summary)] if watched else [*_figure_lines(summary), *recoveries]
    lines += _finding_lines(summary, watched)
    if summary["status"] == "finished":
        lines += [*class_lines(summary["eval"] or {})] * watched
        lines.append(f"Model: {run.model_path}")
        if (page := Location(run.path) / REPORT_FILE).is_file():
            lines.append(f"Report: {page}")
        best = summary["best_step"]
        if best != (summary["model_step"] or summary["steps"]) and best in run.checkpoints:
            lines.append(f"Step {best} was better than the last. Export it with --checkpoint best.")
    elif summary["status"] != "running":
        kept = f"the checkpoint of step {run.checkpoints[-1]}" if run.checkpoints else "the start"
        lines.append(f"Running the job again resumes from {kept}.")
    return printable_lines("\n".join(lines))


def describe_submission(submission: Submission) -> str:
    summary = submission.summary
    lines = [f"{summary['status'].capitalize()}: {submission.id}", f"Run folder: {submission.path}"]
    lines += [f"Cause: {summary['error']}"] * bool(summary["error"])
    lines += [f"  | {line}" for line in submission.log.splitlines()[-_LAST_LINES:]]
    return printable_lines("\n".join(lines))


def _finding_lines(summary: dict[str, Any], watched: bool) -> Iterator[str]:
    """Warnings are repeated beside the scores, as those from the start have long scrolled away."""
    for notice in (summary["findings"] or {}).get("notices", []):
        if notice["warning"]:
            yield f"Warning: {notice['message']}"
        elif not watched:
            yield f"Note: {notice['message']}"


def _sample_lines(summary: dict[str, Any]) -> Iterator[str]:
    before, after = ((summary[key] or {}).get("samples", []) for key in ("eval_before", "eval"))
    for index, sample in enumerate(after[:_MOST_SAMPLES]):
        earlier = before[index]["answer"] if index < len(before) else None
        texts = {"Prompt": sample["prompt"], "Before": earlier, "After": sample["answer"], "Wanted": sample["expected"]}
        for label, text in texts.items():
            if text is not None:
                yield f"{label + ':':8}" + textwrap.indent(_shortened(text.strip()) or "(empty)", " " * 8).lstrip()
        yield ""


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _figure_lines(summary: dict[str, Any]) -> Iterator[str]:
    skipped = f" ({summary['skipped_steps']} skipped)" if summary["skipped_steps"] else ""
    early = ", stopped early" * summary["stopped_early"]
    yield f"{summary['status'].capitalize()}: {summary['steps']} of {summary['total_steps']} steps{skipped}{early}"
    if summary["status"] == "failed":
        yield f"Cause: {summary['error']}"
    if summary["model_step"] not in (None, summary["steps"]):
        yield f"The model and its scores are those of step {summary['model_step']}, which was the best."
    for name, figures in before_and_after(summary).items():
        yield f"Evaluation {name}: {figures}"
    if summary["tokens_per_second"]:
        yield f"Speed: {summary['tokens_per_second']:,.0f} tokens/s"
    if summary["peak_memory_bytes"]:
        predicted = summary["predicted_memory_bytes"]
        yield f"Peak memory: {format_bytes(summary['peak_memory_bytes'])}" + (
            f" (predicted {format_bytes(predicted)})" if predicted else ""
        )
