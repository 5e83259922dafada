"""A file that is being read: its bytes decompressed, and its text decoded."""

import io
import json
import lzma
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from orchestrator.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Cells, Row, RowError, measured
from orchestrator.data.tally import Tally
from orchestrator.spec.sources import Format, SourceSpec

_PIECE_CHARACTERS = 2**16


@dataclass
class Reading:
    file: pa.NativeFile
    index: int
    """The position of the file among those of its source."""
    format: Format
    compression: str | None
    spec: SourceSpec
    tally: Tally
    is_header: Callable[[Sequence[str]], bool]
    """Whether some names are the columns that the job needs."""
    progress: float | None = None
    """The share that has been read, from readers that do not go through the file from front to back."""

    def row(self, number: int, cells: Cells) -> Row:
        return measured((self.index, number), cells)

    def error(self, number: int, reason: str) -> RowError:
        return RowError(reason, (self.index, number))

    def note(self, kind: str, number: int) -> None:
        self.tally.note(kind, (self.index, number))

    def share_read(self) -> float:
        if self.progress is not None:
            return self.progress
        if self.file.closed:
            return 1.0
        return self.file.tell() / max(self.file.size(), 1)

    def stream(self) -> io.BufferedReader:
        if self.compression == "xz":
            return io.BufferedReader(lzma.LZMAFile(self.file))
        raw = pa.CompressedInputStream(self.file, self.compression) if self.compression else self.file
        return io.BufferedReader(raw, buffer_size=2**20)

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, long ones in several pieces. Every kind of line end becomes `\\n`."""
        stream = self.stream()
        encoding = self.spec.encoding or json.detect_encoding(stream.peek(4)[:4])
        number = 1
        with io.TextIOWrapper(stream, encoding) as text:
            try:
                piece = text.readline(_PIECE_CHARACTERS).removeprefix("\ufeff")
                while piece:
                    yield number, piece
                    number += piece[-1] == "\n"
                    piece = text.readline(_PIECE_CHARACTERS)
            except UnicodeDecodeError as error:
                raise self.error(
                    number + error.object.count(b"\n", 0, error.start),
                    f"byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}. Save the file as UTF-8, "
                    "or name its encoding, as in {path: ..., encoding: cp1252} for Western European Windows.",
                ) from None

    def lines(self) -> Iterator[str]:
        begun: list[str] = []
        for number, piece in self.pieces():
            begun.append(piece)
            if piece[-1] == "\n":
                yield "".join(begun)
                begun.clear()
            elif sum(map(len, begun)) > MAX_ROW_CHARACTERS:
                raise self.error(number, TOO_LARGE)
        if begun:
            yield "".join(begun)
