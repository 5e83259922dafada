"""In a table that quotes no cells, a stray quotation mark swallows the rows up to the next one.

The result is a valid row with a cell of several lines, so only the rest of the file can tell the two apart.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from orchestrator.data.readers.streams import Reading

_ROWS_READ_AHEAD = 100
_ROWS_REMEMBERED = 5000  # enough to know a column of labels
_LONGEST_CELL_REMEMBERED = 200
_LEAST_SHARE_TO_BE_USUAL = 0.1
_ENDS_IN_INCHES = re.compile(r'\d"\s*$')


class CsvRecord(NamedTuple):
    """A row of a table, with the lines that it was read from."""

    number: int
    """The number of its first line."""
    lines: list[str]
    cells: list[str]


def without_swallowed_rows(reading: Reading, records: Iterator[CsvRecord], delimiter: str) -> Iterator[CsvRecord]:
    """Yields the same records. One that is likely several rows is an error, and one that may be is noted."""
    style = _FileStyle()
    for first in records:
        following = islice(records, _ROWS_READ_AHEAD) if _as_rows(first, delimiter) else ()
        batch = [(record, _as_rows(record, delimiter)) for record in (first, *following)]
        for record, rows in batch:
            if not rows:
                style.learn_from(record)
        for record, rows in batch:
            if rows:
                _review(reading, record, rows, style)
            yield record


def _as_rows(record: CsvRecord, delimiter: str) -> list[list[str]]:
    """Returns the cells of each line, if the record has several lines that would all be rows without quoting."""
    if len(record.lines) == 1:
        return []
    rows = [line.removesuffix("\n").split(delimiter) for line in record.lines if line.strip()]
    # Only a program that quotes cells doubles the marks in them, or keeps a line break at a cell's start or end.
    is_written = any('"' in cell or cell != cell.strip("\n") for cell in record.cells)
    are_ditto_marks = all('"' in row for row in rows)
    if is_written and not are_ditto_marks:
        return []
    are_rows = len(rows) > 1 and all(len(row) == len(record.cells) for row in rows)
    return rows if are_rows else []


class _FileStyle:
    """How the rows of a file that are beyond doubt are written."""

    def __init__(self) -> None:
        self.quotes_cells = False
        self.has_bare_quotes = False
        self.has_cells_of_several_lines = False
        self._rows = 0
        self._values: defaultdict[int, set[str]] = defaultdict(set)
        self._starts: Counter[tuple[int, str]] = Counter()

    def learn_from(self, record: CsvRecord) -> None:
        text = "".join(record.lines)
        if '"' in text:
            is_bare = '""' not in text and any('"' in cell for cell in record.cells)
            self.has_bare_quotes |= is_bare
            self.quotes_cells |= not is_bare
            self.has_cells_of_several_lines |= any("\n" in cell.strip() for cell in record.cells)
        if self._rows < _ROWS_REMEMBERED:
            self._rows += 1
            for column, cell in enumerate(record.cells):
                self._starts[column, _start_of(cell)] += 1
                if cell.strip() and len(cell) < _LONGEST_CELL_REMEMBERED:
                    self._values[column].add(cell.strip())

    def is_prose(self, rows: list[list[str]]) -> bool:
        """Tells whether a space or a line break follows a comma, which in most tables no cell begins with."""
        for row in rows[:-1]:
            for column, cell in enumerate(row[1:], start=1):
                start = _start_of(cell)
                if start != "text" and self._starts[column, start] <= _LEAST_SHARE_TO_BE_USUAL * self._rows:
                    return True
        return False

    def has_known_column(self, rows: list[list[str]]) -> bool:
        """Tells whether in some column, such as the labels', each of these rows has a value that others have too."""
        columns = enumerate(zip(*rows, strict=True))
        return any({cell.strip() for cell in cells} <= self._values[column] for column, cells in columns)


def _start_of(cell: str) -> str:
    if not cell:
        return "nothing"
    if cell[0].isspace():
        return "space"
    return "text"


def _review(reading: Reading, record: CsvRecord, rows: list[list[str]], style: _FileStyle) -> None:
    if len(record.cells) == 1:  # any text of several lines looks like rows of one column
        is_possible = not style.quotes_cells
        is_likely = is_possible and len(rows) > 2 and bool(_ENDS_IN_INCHES.search(record.lines[-1]))
    else:
        is_possible = not style.is_prose(rows)
        is_likely = is_possible and not style.has_cells_of_several_lines
    if is_likely or (is_possible and style.has_bare_quotes) or style.has_known_column(rows):
        last_line = record.number + len(record.lines) - 1
        raise reading.error(
            record.number,
            f"a quotation mark opens a cell here and the next closes it on line {last_line}, so {len(rows):,} lines "
            "that each look like a row would be read as one. If they are rows, set {path: ..., quoted: false}, or put "
            "such cells in quotes and double the marks in them. If they are one cell, set quoted: true.",
        )
    if is_possible:
        reading.note("joined_lines", record.number)
