"""Evaluations and predictions, in a few lines."""

from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.data.rows import printable, printable_lines

_MOST_CLASSES = 20
_MOST_CLASSES_IN_A_MATRIX = 8
_MOST_MIX_UPS = 5


def figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def scores_in(evaluation: Mapping[str, Any]) -> dict[str, float | None]:
    """Those besides the loss."""
    return {name: it for name, it in evaluation.items() if isinstance(it, float | None) and name != "loss"}


def describe_scores(evaluation: Mapping[str, Any]) -> str:
    return "".join(f", {name} {figure(value)}" for name, value in scores_in(evaluation).items())


def describe_overlap(evaluation: Mapping[str, Any]) -> str | None:
    """Says how many of its examples were trained on, and what the others score."""
    if not (overlap := evaluation.get("overlap")):
        return None
    if not (scores := overlap["scores_without"]):
        return "All evaluation examples are also trained on, so these scores say nothing about new data."
    counts = f"{overlap['trained_on']:,} of the {overlap['examples']:,}"
    figures = ", ".join(f"{name} {figure(value)}" for name, value in scores.items())
    return f"{counts} evaluation examples are also trained on. Without them: {figures}"


def before_and_after(summary: Mapping[str, Any]) -> dict[str, str]:
    """Gives each score of a run as it was before training and as it is now, if both were taken on the same data."""
    evaluations = [each for each in (summary["eval_before"], summary["eval"]) if each and "earlier_data" not in each]
    if not evaluations:
        return {}
    overlap, shown = evaluations[-1].get("overlap"), {}
    for name in ("loss", *scores_in(evaluations[-1])):
        shown[name] = " → ".join(figure(each[name]) for each in evaluations if name in each)
        if overlap and name in overlap["scores_without"]:
            shown[name] += f" ({figure(overlap['scores_without'][name])} without the rows that are trained on)"
        elif overlap and not overlap["scores_without"]:
            shown[name] += " (on rows that are all trained on)"
    return shown


def describe_evaluation(evaluation: Mapping[str, Any]) -> str:
    lines = [f"At step {evaluation['step']}: loss {figure(evaluation['loss'])}{describe_scores(evaluation)}"]
    for name, loss in evaluation["sets"].items() if len(evaluation["sets"]) > 1 else ():
        lines.append(f"  {name}: loss {figure(loss)}{describe_scores(evaluation.get('set_scores', {}).get(name, {}))}")
    if overlap := describe_overlap(evaluation):
        lines.append(overlap)
    return printable_lines("\n".join([*lines, *class_lines(evaluation)]))


def class_lines(evaluation: Mapping[str, Any]) -> Iterator[str]:
    """Of many classes, the weakest and the most frequent mix-ups."""
    if not (classes := evaluation.get("classes")):
        return
    names, confusion = list(classes), evaluation["confusion"]
    if len(names) > _MOST_CLASSES:
        yield f"\nThe {_MOST_CLASSES} weakest of {len(names)} classes:"
        names = sorted(names, key=lambda name: classes[name]["f1"])[:_MOST_CLASSES]
    has_matrix, width = len(classes) <= _MOST_CLASSES_IN_A_MATRIX, max(len(printable(name)) for name in names)
    columns = {name: max(6, len(printable(name))) for name in names} if has_matrix else {}
    heading = "".join(f"  {printable(name):>{cells}}" for name, cells in columns.items())
    yield f"\n{'':{width}}  precision  recall     F1    rows" + (f"  | taken for{heading}" if has_matrix else "")
    for name in names:
        counts = "".join(f"  {confusion.get(name, {}).get(other, 0):>{cells},}" for other, cells in columns.items())
        figures = "{precision:9.3f}  {recall:6.3f}  {f1:5.3f}  {rows:6,}".format(**classes[name])
        yield f"{printable(name):{width}}  {figures}" + (f"  |{'':10}{counts}" if has_matrix else "")
    mix_ups = [(n, right, other) for right, row in confusion.items() for other, n in row.items() if other != right]
    for count, right, other in () if has_matrix else sorted(mix_ups, reverse=True)[:_MOST_MIX_UPS]:
        yield f"{count:,} × {printable(right)} taken for {printable(other)}"


def describe_predictions(rows: list[dict[str, Any]]) -> str:
    def line(row: dict[str, Any]) -> str:
        chance = row.get(f"probability_{row['prediction']}" if "choice" not in row else f"probability_{row['choice']}")
        return row["prediction"] if chance is None else f"{row['prediction']} ({chance:.1%})"

    return printable_lines("\n".join(map(line, rows)))
