"""Sources that are files of one format, on the local disk or in an object store."""

import hashlib
import math
from collections.abc import Callable, Iterator

from orchestrator.data.layouts import Layouts
from orchestrator.data.readers.columnar import read_columnar
from orchestrator.data.readers.delimited import read_delimited
from orchestrator.data.readers.json_rows import read_json
from orchestrator.data.readers.plain import read_document, read_lines, read_paragraphs
from orchestrator.data.readers.streams import Reading
from orchestrator.data.rows import Place, Row, printable
from orchestrator.data.sources.base import Source, explained
from orchestrator.data.sources.listing import compression_of, list_files
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import DataError, JobError
from orchestrator.spec.paths import is_uri
from orchestrator.spec.sources import SourceSpec
from orchestrator.storage.location import filesystem_of

_TABLE_KEYS = {"encoding", "columns", "delimiter", "quoted"}
_FORMATS: dict[str, tuple[Callable[[Reading], Iterator[Row]], set[str]]] = {
    "json": (read_json, {"encoding"}),
    "csv": (read_delimited, _TABLE_KEYS),
    "tsv": (read_delimited, _TABLE_KEYS),
    "parquet": (read_columnar, set()),
    "arrow": (read_columnar, set()),
    "text": (read_lines, {"encoding", "document"}),
}


class FileSource(Source):
    def __init__(self, spec: SourceSpec, layouts: Layouts, seed: int) -> None:
        super().__init__(spec, layouts, seed)
        self._filesystem, path = filesystem_of(str(spec.path))
        with explained(self.name):
            self._files, self._format, passed_over = list_files(self._filesystem, path, spec.format, self.name)
        self.passed_over = tuple(passed_over)
        self._reader, keys = _FORMATS[self._format]
        self._refuse_other_keys({*keys, "format"}, f"{self._format} files")
        self._document = spec.document
        if self._document is None and self._format == "text" and layouts.rules.reads_whole_files:
            self._document = "file"
        if self._document == "paragraph":
            self._reader = read_paragraphs
        if self._document == "file" and (not layouts.rules.reads_whole_files or layouts.keys or spec.sample):
            raise JobError(
                f"{self.name}: a whole file is one document only for the text task, and without a template or a "
                "sample. Set {path: ..., document: line}, or paragraph."
            )
        self._bytes = sum(file.size for file in self._files)
        self._bytes_done = 0
        self._reading: Reading | None = None

    def all_rows(self, tally: Tally) -> Iterator[Row]:
        return self._read(tally, math.inf)

    def rows(self, tally: Tally) -> Iterator[Row]:
        return self._read(tally, self.spec.limit or math.inf) if self._document == "file" else super().rows(tally)

    def _read(self, tally: Tally, lines_left: float) -> Iterator[Row]:
        self._bytes_done = 0
        for index, info in enumerate(self._files):
            if lines_left <= 0:
                return
            with explained(self.describe((index, 0))), self._filesystem.open_input_file(info.path) as file:
                compression = compression_of(info.path)
                reading = self._reading = Reading(
                    file, index, self._format, compression, self.spec, tally, self.layouts.can_read
                )
                row = None
                for row in read_document(reading, lines_left) if self._document == "file" else self._reader(reading):
                    lines_left -= row.stands_for
                    yield row
                if row is None:
                    reading.note("empty_file", 0)
            self._bytes_done, self._reading = self._bytes_done + info.size, None

    def share_read(self) -> float:
        current = self._reading.share_read() * self._files[self._reading.index].size if self._reading else 0
        return (self._bytes_done + current) / max(self._bytes, 1)

    def describe(self, place: Place) -> str:
        index, number = place
        scheme = self.name.partition("://")[0] + "://" if is_uri(self.name) else ""
        file = scheme + printable(self._files[index].path)
        return f"{file}, {'row' if self._reader is read_columnar else 'line'} {number}" if number else file

    def content_hash(self) -> str:
        if self.spec.limit and not self.spec.sample:  # the rest of a huge file need not be read
            return super().content_hash()
        digest = hashlib.sha256(f"{self._format} {self._seed if self.spec.sample else ''}".encode())
        for index, info in enumerate(self._files):
            digest.update(f"{info.size} {compression_of(info.path)}".encode())
            with explained(self.describe((index, 0))), self._filesystem.open_input_file(info.path) as file:
                while block := file.read(2**23):
                    digest.update(block)
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        with explained(self.name):
            now = self._filesystem.get_file_info([file.path for file in self._files])
        for index, (old, new) in enumerate(zip(self._files, now, strict=True)):
            if old.size != new.size or (not is_uri(self.name) and old.mtime_ns != new.mtime_ns):
                raise DataError(f"{self.describe((index, 0))} changed while it was read. Start again once it is whole.")
