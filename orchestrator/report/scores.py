"""Evaluations and predictions, in a few lines."""

from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.data.rows import printable, printable_lines
from orchestrator.report.tables import format_table

_MOST_CLASSES = 20
_MOST_CLASSES_IN_A_MATRIX = 8
_MOST_CONFUSIONS = 5


def format_score(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.4f}"


def scores_in(evaluation: Mapping[str, Any]) -> dict[str, float | None]:
    """Returns the scores of an evaluation, other than its loss."""
    return {name: value for name, value in evaluation.items() if isinstance(value, float | None) and name != "loss"}


def describe_scores(evaluation: Mapping[str, Any]) -> str:
    return "".join(f", {name} {format_score(value)}" for name, value in scores_in(evaluation).items())


def describe_overlap(evaluation: Mapping[str, Any]) -> str | None:
    """Says how many of its examples were trained on, and what the others score."""
    overlap = evaluation.get("overlap")
    if not overlap:
        return None
    if not overlap["scores_without"]:
        return "All evaluation examples are also trained on, so these scores say nothing about new data."
    counts = f"{overlap['trained_on']:,} of the {overlap['examples']:,}"
    scores = ", ".join(f"{name} {format_score(value)}" for name, value in overlap["scores_without"].items())
    return f"{counts} evaluation examples are also trained on. Without them: {scores}"


def before_and_after(summary: Mapping[str, Any]) -> dict[str, str]:
    """Gives each score of a run as it was before training and as it is now, if both were taken on the same data."""
    evaluations = [each for each in (summary["eval_before"], summary["eval"]) if each and "earlier_data" not in each]
    if not evaluations:
        return {}
    overlap = evaluations[-1].get("overlap")
    shown = {}
    for name in ("loss", *scores_in(evaluations[-1])):
        shown[name] = " → ".join(format_score(each[name]) for each in evaluations if name in each)
        if overlap and name in overlap["scores_without"]:
            shown[name] += f" ({format_score(overlap['scores_without'][name])} without the rows that are trained on)"
        elif overlap and not overlap["scores_without"]:
            shown[name] += " (on rows that are all trained on)"
    return shown


def describe_evaluation(evaluation: Mapping[str, Any]) -> str:
    lines = [f"At step {evaluation['step']}: loss {format_score(evaluation['loss'])}{describe_scores(evaluation)}"]
    if len(evaluation["sets"]) > 1:
        for name, loss in evaluation["sets"].items():
            scores = evaluation.get("set_scores", {}).get(name, {})
            lines.append(f"  {name}: loss {format_score(loss)}{describe_scores(scores)}")
    overlap = describe_overlap(evaluation)
    if overlap:
        lines.append(overlap)
    return printable_lines("\n".join([*lines, *class_lines(evaluation)]))


def class_lines(evaluation: Mapping[str, Any]) -> Iterator[str]:
    """Yields each class's scores, with the confusion matrix or, if that is too large, its largest errors."""
    classes = evaluation.get("classes")
    if not classes:
        return
    names = list(classes)
    if len(names) > _MOST_CLASSES:
        yield f"\nThe {_MOST_CLASSES} weakest of {len(names)} classes:"
        names = sorted(names, key=lambda name: classes[name]["f1"])[:_MOST_CLASSES]
    confusion = evaluation.get("confusion", {})  # rows with several labels have none
    has_matrix = confusion and len(classes) <= _MOST_CLASSES_IN_A_MATRIX
    header = ["", "precision", "recall", "F1", "rows"]
    if has_matrix:
        header += ["| predicted as", *names]
    rows = []
    for name in names:
        scores = classes[name]
        row = [name, *(f"{scores[key]:.3f}" for key in ("precision", "recall", "f1")), f"{scores['rows']:,}"]
        if has_matrix:
            predicted = confusion.get(name, {})
            row += ["", *(f"{predicted.get(other, 0):,}" for other in names)]
        rows.append(row)
    yield "\n" + format_table(header, rows, align="right")
    if not has_matrix:
        yield from _commonest_confusions(confusion)


def _commonest_confusions(confusion: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    errors = [
        (count, label, predicted)
        for label, row in confusion.items()
        for predicted, count in row.items()
        if predicted != label
    ]
    for count, label, predicted in sorted(errors, reverse=True)[:_MOST_CONFUSIONS]:
        yield f"{count:,} × {printable(label)} predicted as {printable(predicted)}"


def describe_predictions(rows: list[dict[str, Any]]) -> str:
    return printable_lines("\n".join(map(_prediction_line, rows)))


def _prediction_line(row: dict[str, Any]) -> str:
    if "prediction" not in row:
        return ", ".join(f"{name} {value:.6g}" for name, value in row.items() if name.startswith("prediction_"))
    if isinstance(row["prediction"], float):
        return f"{row['prediction']:.6g}"
    if isinstance(row["prediction"], list):
        return ", ".join(f"{label} ({row[f'probability_{label}']:.1%})" for label in row["prediction"]) or "no label"
    # The probabilities of choices are named by index, and those of labels by label.
    probability = row.get(f"probability_{row.get('choice', row['prediction'])}")
    if probability is None:
        return row["prediction"]
    return f"{row['prediction']} ({probability:.1%})"
