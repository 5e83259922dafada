"""A source gives numbered rows, a hash of its content, and the words for a place in it."""

import hashlib
import lzma
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import pyarrow as pa

from orchestrator.data.layouts import Layouts
from orchestrator.data.rows import Place, Row, RowError, printable
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import DataError, JobError
from orchestrator.spec.paths import is_uri
from orchestrator.spec.sources import SourceSpec

_READER_KEYS = {"format", "encoding", "columns", "delimiter", "quoted", "document", "subset", "split", "revision"}


class Source(ABC):
    passed_over: tuple[str, ...] = ()
    """Names of files in the source's folder that are not read."""
    is_quick = True
    """Whether the first rows can be had at once."""

    def __init__(self, spec: SourceSpec, layouts: Layouts, seed: int) -> None:
        self.spec = spec
        self.layouts = layouts
        self._seed = seed
        path = str(spec.path)
        self.name = printable(path.partition("?")[0] if is_uri(path) else path)

    @property
    def short_name(self) -> str:
        return printable(self.spec.name or "") or self.name.rstrip("/").rpartition("/")[2]

    @abstractmethod
    def all_rows(self, tally: Tally) -> Iterator[Row]:
        """Yields the rows, whatever the limit."""

    @abstractmethod
    def share_read(self) -> float: ...

    def describe(self, place: Place) -> str:
        _, number = place
        if not number:
            return self.name
        return f"{self.name}, row {number:,}"

    def rows(self, tally: Tally) -> Iterator[Row]:
        if not (self.spec.sample and self.spec.limit):
            return islice(self.all_rows(tally), self.spec.limit)
        total = sum(1 for _ in self.all_rows(Tally()))
        drawn = set(random.Random(self._seed).sample(range(total), min(self.spec.limit, total)))
        return (row for index, row in enumerate(self.all_rows(tally)) if index in drawn)

    def content_hash(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows(Tally()):
            digest.update(repr(row).encode())
        return digest.hexdigest()

    def require_unchanged(self) -> None:  # noqa: B027 (only files can be changed from outside)
        """Guards the cache against rows that are not those that were hashed."""

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise DataError(f"{self.describe(error.place or (0, 0))}: {error.reason}") from None

    def _refuse_other_keys(self, applicable: set[str], kind: str) -> None:
        given = sorted(key for key in _READER_KEYS - applicable if getattr(self.spec, key) is not None)
        if given:
            advice = "Remove it, or set format." if "format" in applicable else "Remove it."
            raise JobError(f"{self.name}: '{given[0]}' does not apply to {kind}. {advice}")


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException) as error:
        reason = printable(str(error).partition("\n")[0].rstrip("."))
        raise DataError(
            f"{name} cannot be read: {reason}. Check that you have access, and that it is whole and what its "
            "extension says."
        ) from None
