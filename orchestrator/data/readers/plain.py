"""Plain text, as the column `text`."""

from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile

from orchestrator.data.excerpts import excerpts
from orchestrator.data.readers.streams import Reading
from orchestrator.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row


def read_lines(reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(reading.lines(), start=1):
        if line.strip():
            yield reading.row(number, {"text": line.removesuffix("\n")})


def read_paragraphs(reading: Reading) -> Iterator[Row]:
    for is_blank, numbered in groupby(enumerate(reading.lines(), start=1), key=lambda pair: pair[1].isspace()):
        if is_blank:
            continue
        number, line = next(numbered)
        lines, characters = [line], len(line)
        for _, line in numbered:  # noqa: B031 (the rest of the same group)
            lines.append(line)
            characters += len(line)
            if characters > MAX_ROW_CHARACTERS:
                raise reading.error(number, TOO_LARGE)
        yield reading.row(number, {"text": "".join(lines).removesuffix("\n")})


def read_document(reading: Reading, most_lines: float) -> Iterator[Row]:
    """Reads the whole file as one document of any size, in excerpts. Its lines count as its rows."""
    pieces = (piece for _, piece in takewhile(lambda pair: pair[0] <= most_lines, reading.pieces()))
    number = 1
    for excerpt in excerpts(_without_final_space(pieces)):
        line_ends = excerpt.text.count("\n")
        lines = line_ends if excerpt.after else line_ends + 1
        yield Row((reading.index, number), {"text": excerpt}, len(excerpt.text), lines)
        number += line_ends


def _without_final_space(pieces: Iterable[str]) -> Iterator[str]:
    """Drops the white space at the end of a file, in which editors differ."""
    held_back: list[str] = []
    for piece in pieces:
        text = piece.rstrip()
        if text:
            yield "".join(held_back) + text
            held_back.clear()
        held_back.append(piece[len(text) :])
