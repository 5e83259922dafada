"""The layout of `regression`: a text with a number."""

from orchestrator.data.layouts.records import Layout, LayoutRequest, Names, Scored
from orchestrator.data.numbers import number_in
from orchestrator.data.rows import Cells, RowError
from orchestrator.spec.task_keys import label_text

SCORE_NAMES = ("score", "rating", "target")


def scored_text(request: LayoutRequest, names: Names) -> Layout:
    text, columns = request.template("text").bind(names), request.template("text").columns(names)
    if not request.needs_labels:
        return Layout("text", lambda cells: Scored(text(cells), 0.0), columns)
    column = request.label_column(names, *SCORE_NAMES)
    renamed = request.keys.get("label_map", {})

    def read(cells: Cells) -> Scored:
        value = cells[column]
        value = renamed.get(str(label_text(value)).strip(), value)
        try:
            return Scored(text(cells), number_in(value, column))
        except RowError as error:
            is_word = isinstance(value, str) and value.replace(" ", "").isalpha()
            advice = " data.label_map gives words their numbers, as in {bad: 0, good: 1}." if is_word else ""
            raise RowError(error.reason + advice) from None

    return Layout("text and score", read, (*columns, column))
