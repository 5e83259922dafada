"""The page's charts, as figures for Plotly."""

import html
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from plotly.colors import qualitative

from orchestrator.report.page.runs import Shown
from orchestrator.report.scores import scores_in
from orchestrator.spec.units import GIB

Figure = dict[str, Any]

MOST_POINTS = 1000
_MOST_CLASSES, _MOST_CLASSES_WITH_NUMBERS = 100, 15
_GREY = "#8b949e"
_OF_A_STEP: dict[str, Callable[[dict[str, Any]], float | None]] = {
    "Training loss": lambda line: line["loss"],
    "Gradient norm": lambda line: line["grad_norm"],
    "Learning rate": lambda line: line["learning_rate"],
    "Tokens a second": lambda line: line["tokens"] / line["seconds"],
}


def charts(runs: Sequence[Shown]) -> Iterator[tuple[str, Figure]]:
    colours = {run.name: qualitative.D3[n % len(qualitative.D3)] for n, run in enumerate(runs)}

    def figure(traces_of: Callable[[Shown], list[Figure]], **axis: Any) -> Figure:
        traces = [
            {"name": _as_text(run.name), **trace, "line": {"color": colours[run.name], **trace.get("line", {})}}
            for run in runs
            for trace in traces_of(run)
        ]
        marks = [_mark(it["step"], colours[run.name]) for run in runs for it in run.summary["recoveries"]]
        axes = {"xaxis": {"title": {"text": "step"}, "zeroline": False}, "yaxis": {"exponentformat": "e", **axis}}
        return {"data": traces, "layout": axes | {"shapes": marks, "showlegend": len(traces) > 1}}

    first, *others = ((title, figure(partial(_curves, value=value))) for title, value in _OF_A_STEP.items())
    yield first
    for name in dict.fromkeys(name for run in runs for it in run.evaluations for name in ("loss", *scores_in(it))):
        yield f"Evaluation {name}", figure(partial(_evaluated, name=name))
    yield from others
    yield "Peak memory, GiB", figure(lambda run: _memory(run, len(runs) > 1), rangemode="tozero")


def confusion_matrix(run: Shown) -> Figure | None:
    """Of very many classes, the weakest."""
    evaluation = run.summary["eval"] or {}
    if not (classes := evaluation.get("classes")):
        return None
    kept = set(sorted(classes, key=lambda name: classes[name]["f1"])[:_MOST_CLASSES])
    names = [name for name in classes if name in kept]
    counts = [[evaluation["confusion"].get(right, {}).get(picked, 0) for picked in names] for right in names]
    labels, is_small = list(map(_as_text, names)), len(names) <= _MOST_CLASSES_WITH_NUMBERS
    cells = {"type": "heatmap", "x": labels, "y": labels, "z": counts, "colorscale": [[0, "#fff"], [1, "#1f77b4"]]}
    cells |= {"texttemplate": "%{z}" * is_small, "hovertemplate": "%{z} × %{y} taken for %{x}<extra></extra>"}
    axis = {"type": "category", "automargin": True, "dtick": 1, "tickfont": {"size": 12 if is_small else 8}}
    layout = {
        "xaxis": axis | {"title": {"text": "predicted", "standoff": 12}},
        "yaxis": axis | {"title": {"text": "right", "standoff": 12}, "autorange": "reversed"},
        "height": max(320, 250 + 10 * len(names)),
    }
    return {"data": [cells], "layout": layout}


def _as_text(text: str) -> str:
    """Plotly reads some HTML in labels."""
    return html.escape(text, quote=False)


def _curves(run: Shown, value: Callable[[dict[str, Any]], float | None]) -> list[Figure]:
    """A long run is drawn as the means of stretches of steps."""
    stride = max(1, math.ceil(len(run.metrics) / MOST_POINTS))
    stretches = [run.metrics[start : start + stride] for start in range(0, len(run.metrics), stride)]
    finite = ([it for it in map(value, lines) if it is not None] for lines in stretches)
    means = [sum(values) / len(values) if values else None for values in finite]
    return [{"x": [lines[-1]["step"] for lines in stretches], "y": means, "mode": "lines" if means[1:] else "markers"}]


def _evaluated(run: Shown, name: str) -> list[Figure]:
    """Evaluations on other data than today's get a line of their own."""
    traces = []
    for data in dict.fromkeys(it.get("earlier_data") for it in run.evaluations):
        evaluations = [it for it in run.evaluations if it.get("earlier_data") == data]
        trace: Figure = {"x": [it["step"] for it in evaluations], "y": [it.get(name) for it in evaluations]}
        if data:
            trace |= {"name": f"{_as_text(run.name)}, on earlier data", "line": {"dash": "dot"}}
        traces.append(trace | {"mode": "lines+markers"})
    return traces


def _memory(run: Shown, is_one_of_many: bool) -> list[Figure]:
    prefix = f"{_as_text(run.name)}, " * is_one_of_many
    measured = _curves(run, lambda line: line["peak_memory_bytes"] / GIB)[0] | {"name": f"{prefix}measured"}
    if not ((predicted := run.summary["predicted_memory_bytes"]) and run.metrics):
        return [measured]
    changes = (it for it in run.summary["recoveries"] if it["new_plan"] != it["old_plan"])
    since = max((it["step"] - it["steps_lost"] for it in changes), default=0)  # it is for the latest plan
    line = {"x": [since + 1, run.metrics[-1]["step"]], "y": [predicted / GIB] * 2, "mode": "lines"}
    return [measured, line | {"name": f"{prefix}predicted", "line": {"dash": "dash"}}]


def _mark(step: int, colour: str) -> Figure:
    label: Figure = {"text": "recovery", "textposition": "end", "font": {"size": 10, "color": _GREY}}
    label |= {"textangle": 0, "xanchor": "left", "yanchor": "top"}
    place = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "line", **place, "line": {"color": colour, "width": 1, "dash": "dot"}, "label": label}
