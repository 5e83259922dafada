"""Sources that are Python objects."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from orchestrator.data.layouts import Layouts
from orchestrator.data.readers.objects import read_object
from orchestrator.data.rows import Row
from orchestrator.data.sources import hub
from orchestrator.data.sources.base import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.sources import InMemory, SourceSpec, is_hub_id


class ObjectSource(Source):
    """Rows in memory, or a Hugging Face data set."""

    def __init__(self, spec: SourceSpec, layouts: Layouts, seed: int, role: str) -> None:
        super().__init__(spec, layouts, seed)
        self._role = role
        self._rows_read = 0
        self.is_quick = isinstance(spec.path, InMemory)
        if isinstance(spec.path, InMemory):
            self.name = f"data.{role} ({type(spec.path.rows).__name__})"
            self._refuse_other_keys(set(), "rows in memory")
        elif hub.is_saved_dataset(spec.path):
            self._refuse_other_keys({"split"}, "a saved data set")
        elif is_hub_id(spec.path):
            self._refuse_other_keys({"split", "subset", "revision"}, "a hub data set")
        else:
            self._refuse_other_keys({"split", "subset"}, "a folder that is read by split or subset")

    @cached_property
    def _rows(self) -> Any:
        if isinstance(self.spec.path, InMemory):
            return self.spec.path.rows
        return hub.load_split(self.spec, self._role)

    def all_rows(self, tally: Tally) -> Iterator[Row]:
        for row in read_object(self._rows):
            self._rows_read = row.place[1]
            yield row

    def share_read(self) -> float:
        return self._rows_read / max(len(self._rows), 1)
