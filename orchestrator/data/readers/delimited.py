"""CSV and TSV. Every cell is text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from orchestrator.data.columns import folded
from orchestrator.data.readers.stray_quotes import Record, without_swallowed_rows
from orchestrator.data.readers.streams import Reading
from orchestrator.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, shown

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_SEARCHED_FOR_HEADER = 20
_EXCEL_HINT = re.compile(r"sep=(.)\n")


class _Table(NamedTuple):
    delimiter: str
    first_line: int
    """The index of the header's line, or without a header that of the first row."""


def read_delimited(reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = reading.lines()
    top = list(islice(lines, _LINES_SEARCHED_FOR_HEADER))
    table = _find_table(reading, top)
    for number, line in enumerate(top[: table.first_line], start=1):
        if line.strip(table.delimiter + " \n") and not _EXCEL_HINT.fullmatch(line):
            reading.note("above_header", number)

    records = _records(reading, table, chain(top[table.first_line :], lines), _is_padded(reading, table, top))
    if reading.spec.quoted is None:
        records = without_swallowed_rows(reading, records, table.delimiter)
    number, _, header = (0, [], reading.spec.columns) if reading.spec.columns else next(records, Record(0, [], []))
    names = [name.strip() for name in header]
    if repeated := [name for name, times in Counter(filter(None, names)).items() if times > 1]:
        raise reading.error(number, f"two columns are called {shown(repeated[0])}. Rename one.")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    folded_names = list(map(folded, names[:width]))

    for number, _, cells in records:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise reading.error(
                number,
                f"the row {shown(cells)} does not match the {width} columns {shown(names[:width])}. Put text that "
                f"holds {table.delimiter!r} or a line break in double quotes, and give each column a name and a cell.",
            )
        if width > 1 and all(map(_is_name, cells, folded_names)):
            reading.note("repeated_header", number)
        else:
            yield reading.row(number, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _is_name(cell: str, folded_name: str) -> bool:
    return len(cell) < 200 and folded(cell) == folded_name


def _find_table(reading: Reading, top: Sequence[str]) -> _Table:
    """The header is the first line that has the job's columns, with any of the usual delimiters."""
    hint = _EXCEL_HINT.fullmatch(top[0]) if top else None
    delimiters = reading.spec.delimiter or (hint[1] if hint else _DELIMITERS[reading.format])
    start = next((index for index, line in enumerate(top) if line.strip() and not (hint and index == 0)), 0)
    if not reading.spec.columns:
        for index in range(start, len(top)):
            for delimiter in delimiters:
                if reading.is_header(_cells_of(top[index:], delimiter)):
                    return _Table(delimiter, index)
    widths = {delimiter: len(_cells_of(top[start:], delimiter)) for delimiter in delimiters}
    fitting = [delimiter for delimiter, width in widths.items() if width == len(reading.spec.columns or ())]
    if len(reading.spec.columns or ()) == 1:
        return _Table(delimiters[0], start)
    return _Table(fitting[0] if fitting else max(widths, key=widths.__getitem__), start)


def _cells_of(lines: Sequence[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    except csv.Error:
        return []


def _is_padded(reading: Reading, table: _Table, top: Sequence[str]) -> bool:
    """Whether the header has a space after each delimiter. Otherwise a leading space is part of its cell."""
    if reading.spec.columns or not top:
        return False
    later_names = top[table.first_line].split(table.delimiter)[1:]
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


def _records(reading: Reading, table: _Table, lines: Iterable[str], padded: bool) -> Iterator[Record]:
    """The rows that are not blank."""
    of_row: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            of_row.append(line)
            yield line

    quoting: Any = csv.QUOTE_NONE if reading.spec.quoted is False else csv.QUOTE_MINIMAL
    reader = csv.reader(remembered(), delimiter=table.delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    number = table.first_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Record(number, of_row.copy(), cells)
            number += len(of_row)
            of_row.clear()
    except csv.Error as error:
        stray_quote = (
            "a cell begins with a quotation mark and does not end with one. Double the marks inside quoted cells or, "
            "if this file quotes no cells, set {path: ..., quoted: false}."
        )
        raise reading.error(number, TOO_LARGE if "field limit" in str(error) else stray_quote) from None
