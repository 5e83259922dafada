"""Tables as plain text, for output that is built as a string."""

import io
from collections.abc import Iterable, Sequence
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.data.rows import printable

_UNLIMITED_WIDTH = 1_000_000  # a row stays on one line, so that it can be searched for in a log


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: Literal["left", "right"] = "left") -> str:
    """Lines up the columns. `align` applies to all but the first, which names the rows."""
    table = Table(box=None, pad_edge=False)
    table.add_column(_as_cell(header[0]))
    for heading in header[1:]:
        table.add_column(_as_cell(heading), justify=align)
    for row in rows:
        table.add_row(*map(_as_cell, row))
    output = io.StringIO()
    console = Console(file=output, width=_UNLIMITED_WIDTH, color_system=None, force_terminal=False, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _as_cell(text: str) -> Text:
    """Keeps users' text from being read as rich's markup, or obeyed by the terminal."""
    return Text(printable(text))
