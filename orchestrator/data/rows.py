"""Rows as they are read, with the place that names each in a message."""

from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 32
_MOST_CHARACTERS_SHOWN = 60

TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Split it; a long document can be a .txt file."
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it."

Cells = dict[str, Any]
Place = tuple[int, int]
"""The index of a file in its source, and a line or row in it, from 1. Line 0 stands for the whole file."""


class Row(NamedTuple):
    place: Place
    cells: Cells
    characters: int
    stands_for: int = 1
    """How many rows of the source this is. An excerpt of plain text holds many lines."""


class RowError(Exception):
    """A fault in one row. Whoever knows the place adds it, and the source puts it into words."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.place = place


def measured(place: Place, cells: Cells) -> Row:
    """Returns the row of these cells, or refuses one that is too large or too deeply nested."""
    characters = 0
    level: list[Any] = list(cells.values())
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict):
                inner.extend(value.values())
                characters += len(value)
            elif isinstance(value, list):
                inner.extend(value)
                characters += len(value)
            if characters > MAX_ROW_CHARACTERS:
                raise RowError(TOO_LARGE, place)
        if not inner:
            return Row(place, cells, characters)
        level = inner
    raise RowError(TOO_DEEP, place)


def shown(value: Any) -> str:
    """Returns the start of a user's value for a message, quoted and with control characters escaped."""
    if isinstance(value, str):
        value = value[:_MOST_CHARACTERS_SHOWN]
    text = repr(value)
    if len(text) > _MOST_CHARACTERS_SHOWN:
        return text[: _MOST_CHARACTERS_SHOWN - 3] + "..."
    return text


def printable(text: str) -> str:
    """`text` without the characters that a terminal would obey."""
    return text.translate(_ESCAPES)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A), *range(0xD800, 0xE000))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
