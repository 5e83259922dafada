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
    """Describes a run. One that was `watched` to its end gets its samples, and any other its recoveries."""
    summary = run.summary
    if watched:
        lines = [*_sample_lines(summary), *_result_lines(summary)]
    else:
        lines = list(_result_lines(summary))
        lines += [describe_recovery(Recovered(**recovery)) for recovery in summary["recoveries"]]
    lines += _finding_lines(summary, watched)
    if summary["status"] == "finished":
        if watched:
            lines += class_lines(summary["eval"] or {})
        lines.append(f"Model: {run.model_path}")
        page = Location(run.path) / REPORT_FILE
        if page.is_file():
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
    if summary["error"]:
        lines.append(f"Cause: {summary['error']}")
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
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"


def _result_lines(summary: dict[str, Any]) -> Iterator[str]:
    progress = f"{summary['status'].capitalize()}: {summary['steps']} of {summary['total_steps']} steps"
    if summary["skipped_steps"]:
        progress += f" ({summary['skipped_steps']} skipped)"
    if summary["stopped_early"]:
        progress += ", stopped early"
    yield progress
    if summary["status"] == "failed":
        yield f"Cause: {summary['error']}"
    if summary["model_step"] not in (None, summary["steps"]):
        yield f"The model and its scores are those of step {summary['model_step']}, which was the best."
    for name, figures in before_and_after(summary).items():
        yield f"Evaluation {name}: {figures}"
    if summary["tokens_per_second"]:
        yield f"Speed: {summary['tokens_per_second']:,.0f} tokens/s"
    if summary["peak_memory_bytes"]:
        memory = f"Peak memory: {format_bytes(summary['peak_memory_bytes'])}"
        if summary["predicted_memory_bytes"]:
            memory += f" (predicted {format_bytes(summary['predicted_memory_bytes'])})"
        yield memory
