"""Reading a number off every training row before the data is encoded, to settle keys that depend on them all."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import Cache, cache_path, key_of
from orchestrator.data.encoding import encode_source, in_this_process
from orchestrator.data.examples import shard_schema
from orchestrator.data.notices import no_rows
from orchestrator.data.rows import Row
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.events import Listener
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders.common import batch_of

_SCHEMA = shard_schema(input_ids=pa.int32()).append(pa.field("value", pa.float64()))

ValuesOf = Callable[[Any], Iterable[float]]


def census(job: Job, sources: Sequence[Source], values_of: ValuesOf, emit: Listener) -> np.ndarray:
    """Returns the values of all records. They are cached, so a layout must always come with the same `values_of`."""
    cache = Cache(cache_path(job))
    values = []
    for source in sources:
        entry = encode_source(source, _Census(values_of), cache, in_this_process, emit)
        if not entry.examples:
            raise no_rows(source)
        values += [batch["value"].to_numpy() for batch in cache.batches(entry)]
    return np.concatenate(values)


class _Census:
    """An encoder whose examples have no tokens."""

    joins_rows = False
    identity = key_of("census")

    def __init__(self, values_of: ValuesOf) -> None:
        self._values_of = values_of

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        values = [float(value) for record in records for value in self._values_of(record)]
        return batch_of([(0, 0, 0, [], [], value) for value in values], _SCHEMA)

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        return batches
