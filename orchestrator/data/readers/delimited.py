"""CSV and TSV. Every cell is text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from orchestrator.data.columns import folded
from orchestrator.data.readers.stray_quotes import CsvRecord, without_swallowed_rows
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
    names = _column_names(reading, records)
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


def _column_names(reading: Reading, records: Iterator[CsvRecord]) -> list[str]:
    """Returns the job's `columns`, or else takes the header from the records."""
    if reading.spec.columns:
        header = CsvRecord(0, [], reading.spec.columns)
    else:
        header = next(records, CsvRecord(0, [], []))
    names = [name.strip() for name in header.cells]
    repeated = [name for name, times in Counter(filter(None, names)).items() if times > 1]
    if repeated:
        raise reading.error(header.number, f"two columns are called {shown(repeated[0])}. Rename one.")
    return names


def _is_name(cell: str, folded_name: str) -> bool:
    return len(cell) < 200 and folded(cell) == folded_name


def _find_table(reading: Reading, top: Sequence[str]) -> _Table:
    """Finds the header, which is the first line that has the job's columns with any of the usual delimiters."""
    hint = _EXCEL_HINT.fullmatch(top[0]) if top else None
    if reading.spec.delimiter:
        delimiters = reading.spec.delimiter
    elif hint:
        delimiters = hint[1]
    else:
        delimiters = _DELIMITERS[reading.format]
    start = next((index for index, line in enumerate(top) if line.strip() and not (hint and index == 0)), 0)
    columns = reading.spec.columns or []
    if not columns:
        for index in range(start, len(top)):
            for delimiter in delimiters:
                if reading.is_header(_cells_of(top[index:], delimiter)):
                    return _Table(delimiter, index)
    if len(columns) == 1:
        return _Table(delimiters[0], start)
    widths = {delimiter: len(_cells_of(top[start:], delimiter)) for delimiter in delimiters}
    for delimiter, width in widths.items():
        if width == len(columns):
            return _Table(delimiter, start)
    return _Table(max(widths, key=widths.__getitem__), start)


def _cells_of(lines: Sequence[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    except csv.Error:
        return []


def _is_padded(reading: Reading, table: _Table, top: Sequence[str]) -> bool:
    """Tells whether the header has a space after each delimiter. Otherwise a leading space is part of its cell."""
    if reading.spec.columns or not top:
        return False
    later_names = top[table.first_line].split(table.delimiter)[1:]
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


def _records(reading: Reading, table: _Table, lines: Iterable[str], padded: bool) -> Iterator[CsvRecord]:
    """Yields the rows that are not blank."""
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
                yield CsvRecord(number, of_row.copy(), cells)
            number += len(of_row)
            of_row.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise reading.error(number, TOO_LARGE) from None
        raise reading.error(
            number,
            "a cell begins with a quotation mark and does not end with one. Double the marks inside quoted cells or, "
            "if this file quotes no cells, set {path: ..., quoted: false}.",
        ) from None
