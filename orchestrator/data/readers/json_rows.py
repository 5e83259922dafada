"""JSON objects: one a line, one after another or in an array, whatever the extension says."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from orchestrator.data.readers.streams import Reading
from orchestrator.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Cells, Row, shown

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined bring their byte-order marks along
_READ_AHEAD = 2**16
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


class TypedNumber(float):
    """A number that prints as it was typed: 1.50, not 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _object(pairs: list[tuple[str, Any]]) -> Cells:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise KeyError(next(key for key, following in pairwise(keys) if key == following))
    return cells


_DECODER = json.JSONDecoder(parse_float=TypedNumber, object_pairs_hook=_object)


def read_json(reading: Reading) -> Iterator[Row]:
    cursor = _Cursor(reading)
    in_array = False
    while character := cursor.peek():
        if character == "{":
            yield cursor.take_row()
        elif character == ("]" if in_array else "["):
            in_array = not in_array
            cursor.take_character()
        else:
            reason = 'is not a JSON object. Each row looks like {"column": "value"}; remove all else.'
            raise reading.error(cursor.line, f"{shown(cursor.rest_of_line())} {reason}")
    if in_array:
        raise reading.error(cursor.line, "the file ends inside its array. Was it cut short? Export it again.")


class _Cursor:
    """A position in a file of which only a part is in memory."""

    def __init__(self, reading: Reading) -> None:
        self.line = 1
        self._reading = reading
        self._pieces = reading.pieces()
        self._text = ""
        self._position = 0
        self._lines_counted_to = 0

    def peek(self) -> str:
        """Moves to the next character that is not between rows. At the end of the file there is none."""
        while True:
            self._position = _BETWEEN_ROWS.match(self._text, self._position).end()  # type: ignore[union-attr]
            self.line += self._text.count("\n", self._lines_counted_to, self._position)
            self._lines_counted_to = self._position
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def rest_of_line(self) -> str:
        return self._text[self._position :].partition("\n")[0]

    def take_character(self) -> None:
        self._position += 1

    def take_row(self) -> Row:
        cells, self._position = self._decode()
        return self._reading.row(self.line, cells)

    def _decode(self) -> tuple[Cells, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_ESCAPE
                if ran_out and len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    reason = TOO_LARGE
                elif ran_out and self._read_more():
                    continue
                else:
                    reason = self._explain(error)
            except KeyError as error:
                reason = f"the key {shown(error.args[0])} appears twice in one object. Keep one."
            except RecursionError:
                reason = TOO_DEEP
            except ValueError:
                reason = "a number has thousands of digits. Put it in quotes."
            raise self._reading.error(self.line, reason)

    def _explain(self, error: json.JSONDecodeError) -> str:
        lines_down = self._text.count("\n", self._position, error.pos)
        where = f" on line {self.line + lines_down}" if lines_down else ""
        near = shown(self._text[max(error.pos - 20, self._position) : error.pos + 20])
        return (
            f"the row is not valid JSON ({error.msg.removesuffix(' at')}{where}, near {near}). JSON needs double "
            "quotes, \\n for line breaks in text, closed brackets and no comma before them."
        )

    def _read_more(self) -> bool:
        """At least doubles what is pending, which keeps the retries on a long row linear."""
        pending = self._text[self._position :]
        wanted = max(_READ_AHEAD, len(pending))
        pieces = [pending]
        for _, piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if len(pieces) > 1:
            self._text = "".join(pieces)
            self._position = self._lines_counted_to = 0
        return len(pieces) > 1
