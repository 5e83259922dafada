"""Where rows come from."""

from pathlib import Path

from orchestrator.data.layouts import Layouts
from orchestrator.data.rows import printable
from orchestrator.data.sources import hub
from orchestrator.data.sources.base import Source, explained
from orchestrator.data.sources.files import FileSource
from orchestrator.data.sources.objects import ObjectSource
from orchestrator.spec.errors import DataError
from orchestrator.spec.sources import InMemory, SourceSpec, is_hub_id, is_placeholder

__all__ = ["Source", "open_source"]


def open_source(spec: SourceSpec, layouts: Layouts, seed: int, role: str) -> Source:
    """Returns the source that `spec` names. `role` is `train` or `eval`."""
    if isinstance(spec.path, InMemory):
        return ObjectSource(spec, layouts, seed, role)
    if is_placeholder(spec.path):
        raise DataError(
            f"data.{role} was given as {spec.path}, and such rows are not saved with the job. "
            f"Give them again with job.replace({{'data.{role}': rows}}), or name a file."
        )
    with explained(printable(spec.path)):
        by_split = (spec.split or spec.subset) and Path(spec.path).is_dir()
        is_dataset = is_hub_id(spec.path) or by_split or hub.is_saved_dataset(spec.path)
    if is_dataset:
        return ObjectSource(spec, layouts, seed, role)
    return FileSource(spec, layouts, seed)
