"""Writing predictions to a file."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from orchestrator.spec.errors import JobError
from orchestrator.spec.json_text import to_json
from orchestrator.spec.paths import refuse_if_vanishing
from orchestrator.storage.location import Location

if TYPE_CHECKING:
    import pandas

# What a spreadsheet would run as a formula. A plain number is none.
_FORMULA = re.compile(r"(?![-+]?[0-9]+(\.[0-9]*)?\Z)([\t\r]|\s*[-=+@＝＋－＠])")


def table_writer(file: Location) -> Callable[["pandas.DataFrame"], None]:
    """Returns the function that writes a table to `file`. A bad file is refused now, before any work is done."""
    refuse_if_vanishing(str(file), "--to")
    formats: dict[str, Callable[[pandas.DataFrame], str]] = {
        ".csv": lambda table: _delimited(table, ","),
        ".tsv": lambda table: _delimited(table, "\t"),
        ".jsonl": lambda table: "".join(f"{to_json(row)}\n" for row in rows_of(table)),
    }
    as_text = formats.get(PurePosixPath(file.name).suffix.lower())
    if as_text is None:
        raise JobError(f"cannot tell the format of {file}. End its name in {', '.join(formats)}.")
    if file.exists():
        raise JobError(f"{file} exists. Delete it, or name another file.")
    return lambda table: file.write(as_text(table))


def rows_of(table: "pandas.DataFrame") -> list[dict[Any, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _delimited(table: "pandas.DataFrame", delimiter: str) -> str:
    # All text is quoted, so that a spreadsheet that splits at semicolons finds no formula inside a cell either.
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, table.columns))
    for row in rows_of(table):
        writer.writerow(map(_cell, row.values()))
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, int | float | None):
        return value
    text = to_json(value) if isinstance(value, list | dict) else str(value)
    if _FORMULA.match(text):
        return f"'{text}"
    return text
