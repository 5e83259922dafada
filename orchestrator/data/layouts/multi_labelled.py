"""The layout of multi-label classification, and the ways in which people write a row's labels."""

import re
from typing import Any

from orchestrator.data.columns import is_missing, parsed, require_column, truth_of
from orchestrator.data.layouts.labelled import class_name
from orchestrator.data.layouts.records import Layout, LayoutRequest, MultiLabelled, Names
from orchestrator.data.rows import Cells, RowError, shown

LIST_NAMES = ("labels", "tags", "categories")

_SEPARATOR = re.compile(r"[|;,]")
_QUOTED = re.compile(r"""'([^'\\]*)'|"([^"\\]*)\"""")
# Possessive, or the spaces between two labels could go to either, and a near miss would take exponential time.
_QUOTED_LIST = re.compile(rf"(\s*+({_QUOTED.pattern})\s*+,?)+\s*")
_NUMBERS = re.compile(r"[\d.\s]+")
_MARKS = {"yes": True, "y": True, "x": True, "no": False, "n": False, "": False}


def multi_labelled_text(request: LayoutRequest, names: Names) -> Layout:
    text, columns = request.template("text").bind(names), request.template("text").columns(names)
    if not request.needs_labels:
        return Layout("text", lambda cells: MultiLabelled(text(cells), []), columns)
    renamed = request.keys.get("label_map", {})
    if isinstance(given := request.keys.get("label"), list):
        of_labels = {name: require_column(name, names, "label") for name in given}

        def read_columns(cells: Cells) -> MultiLabelled:
            marked = [name for name, column in of_labels.items() if _is_marked(cells[column], column)]
            return MultiLabelled(text(cells), [class_name(name, name, renamed) for name in marked])

        return Layout("text and a column for each label", read_columns, (*columns, *of_labels.values()))
    column = request.label_column(names, *LIST_NAMES)

    def read(cells: Cells) -> MultiLabelled:
        items, marks = _items(cells[column], column), None
        if _are_marks(items):
            items, marks = [position for position, item in enumerate(items) if truth_of(item)], len(items)
        labels = dict.fromkeys(class_name(item, column, renamed) for item in items)
        return MultiLabelled(text(cells), list(labels), marks)

    return Layout("text and labels", read, (*columns, column))


def _items(cell: Any, column: str) -> list[Any]:
    if is_missing(cell):
        return []
    if isinstance(cell, dict):
        return [name for name, mark in cell.items() if _is_marked(mark, column)]
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str):
        return [cell]
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return _separated(text, column)
    inner = text[1:-1]
    if _QUOTED_LIST.fullmatch(inner):  # as Python prints a list or a set, and NumPy an array without commas
        return [single or double for single, double in _QUOTED.findall(inner)]
    if _NUMBERS.fullmatch(inner):
        return [number.removesuffix(".") for number in inner.split()]
    if set(inner) & set("'\""):
        return _items(parsed(text, f"the column {shown(column)}"), column)
    return _separated(inner, column)


def _separated(text: str, column: str) -> list[str]:
    separators = sorted(set(_SEPARATOR.findall(text)))
    if len(separators) > 1:
        raise RowError(
            f"the column {shown(column)} holds {shown(text)}, whose labels could be parted by '{separators[0]}' or by "
            f"'{separators[1]}'. Write them as a JSON list."
        )
    return [item.strip() for item in _SEPARATOR.split(text) if item.strip()]


def _are_marks(items: list[Any]) -> bool:
    """Tells a multi-hot list from one of indices, which has no value twice and is not written as 1.0 or true."""
    truths = [truth_of(item) for item in items]
    if len(items) < 2 or None in truths:
        return False
    return len(set(truths)) < len(truths) or not all(str(item).isdecimal() for item in items)


def _is_marked(value: Any, column: str) -> bool:
    if is_missing(value):
        return False
    mark = _MARKS.get(str(value).strip().lower(), truth_of(value))
    if mark is None:
        raise RowError(f"the column {shown(column)} holds {shown(value)} for a label. Write 1 or 0, or true or false.")
    return mark
