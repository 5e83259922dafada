"""The layouts of `classification` and `multiple_choice`, and the spelling of their labels."""

import re
from collections.abc import Callable
from typing import Any

from orchestrator.data.columns import as_text, folded, is_missing, listed, parsed, require_column
from orchestrator.data.layouts.records import Labelled, Layout, LayoutRequest, Names, Question
from orchestrator.data.rows import Cells, RowError, shown
from orchestrator.data.templates import Template
from orchestrator.spec.task_keys import label_text

MOST_CHOICES = 100
_LONGEST_LABEL = 200
_WHOLE_NUMBER = re.compile(r"\s*(-?[0-9]{1,18})(\.0*)?\s*")


def labelled_text(request: LayoutRequest, names: Names) -> Layout:
    text, renamed = request.template("text").bind(names), request.keys.get("label_map", {})
    columns = request.template("text").columns(names)
    if not request.needs_labels:
        return Layout("text", lambda cells: Labelled(text(cells), None), columns)
    column = request.label_column(names)

    def read(cells: Cells) -> Labelled:
        return Labelled(text(cells), class_name(cells[column], column, renamed))

    return Layout("text and label", read, (*columns, column))


def multiple_choice(request: LayoutRequest, names: Names) -> Layout:
    prompt, prompt_columns = request.template("prompt").bind(names), request.template("prompt").columns(names)
    choices, choice_columns = _choices(request.keys.get("choices", "choices"), names)
    column = request.label_column(names) if request.needs_labels else None
    are_fixed, renamed = isinstance(request.keys.get("choices"), list), request.keys.get("label_map", {})

    def read(cells: Cells) -> Question:
        offered = choices(cells)
        if not 2 <= len(offered) <= MOST_CHOICES or not all(choice.strip() for choice in offered):
            raise RowError(f"the choices are {shown(offered)}. Give 2 to {MOST_CHOICES}, none of them empty.")
        if column is None:
            return Question(prompt(cells), offered, None)
        label = _label(cells[column], column)
        # Among choices that differ from row to row, a number that happens to be one of them is still an index.
        is_index = type(renamed[label]) is int if label in renamed else type(cells[column]) is int and not are_fixed
        is_text = label in renamed and not is_index
        return Question(prompt(cells), offered, _position(str(renamed.get(label, label)), offered, is_index, is_text))

    columns = (*prompt_columns, *choice_columns, *filter(None, [column]))
    return Layout("prompt, choices and label", read, columns, prompt_columns)


def class_name(value: Any, column: str, renamed: dict[str, Any]) -> str:
    label = _label(value, column)
    if len(label) > _LONGEST_LABEL:
        raise RowError(f"the label {shown(label)} is a long text. Name the column of labels in data.label.")
    return str(renamed.get(label, label))


def _label(value: Any, column: str) -> str:
    """1, 1.0 and '1.0' are one label, as a table with a gap turns its whole numbers into floats."""
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        raise RowError(f"the label in the column {shown(column)} is missing. Fill it in, or drop the row.")
    if isinstance(value, list | dict):
        raise RowError(
            f"the label is {shown(value)}, but a row has exactly one label. Keep one, or for classification set "
            "task.multi_label: true."
        )
    if isinstance(value, float) and not value.is_integer():
        raise RowError(
            f"the label {value} is no whole number. Labels name classes: round them, or make them text. For scores, "
            "use task: regression."
        )
    label = as_text(label_text(value), column)
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(label)) else label


def _choices(given: str | list[str], names: Names) -> tuple[Callable[[Cells], list[str]], list[str]]:
    """Gives the function that reads the choices, and their columns."""
    if isinstance(given, list):
        # A choice such as 'label' is a word, though a column has that name.
        templates = [Template(choice, "choices") for choice in given]
        fills = [template.bind(names if template.fields else ()) for template in templates]
        columns = [column for template in templates for column in template.columns(names)]
        return (lambda cells: [fill(cells) for fill in fills]), columns
    column = require_column(given.strip("{}"), names, "choices")

    def read(cells: Cells) -> list[str]:
        values = parsed(cells[column], f"the column {shown(column)}")
        values = values.get("text", values) if isinstance(values, dict) else values  # as ARC and OpenBookQA have them
        if not isinstance(values, list):
            raise RowError(f"the column {shown(column)} holds {shown(values)}, not a list of choices.")
        return [as_text(value, column) for value in values]

    return read, [column]


def _position(label: str, choices: list[str], is_index: bool, is_text: bool) -> int:
    spelt = [n for n, choice in enumerate(choices) if choice == label]
    spelt = spelt or [n for n, choice in enumerate(choices) if folded(choice) == folded(label)]
    counted = [n for n in range(len(choices)) if str(n) == label]
    meanings = set(counted if is_index else spelt[:1] if is_text else spelt[:1] + counted)
    if len(meanings) > 1:
        raise RowError(
            f"the label {label} could be the choice {shown(choices[spelt[0]])} or the index of "
            f"{shown(choices[counted[0]])}. Say which in data.label_map: a number there is an index, text a choice."
        )
    if not meanings:
        raise RowError(
            f"the label {shown(label)} is none of the choices ({listed(choices)}), nor an index from 0 to "
            f"{len(choices) - 1}. Correct it, or add it to data.label_map, as in {{{shown(label)}: 0}}."
        )
    return meanings.pop()
