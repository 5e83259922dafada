"""Parquet, Arrow files and Arrow tables."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from orchestrator.data.readers.streams import Reading
from orchestrator.data.rows import Cells, Row, RowError, shown

BATCH_ROWS = 256

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"


def read_columnar(reading: Reading) -> Iterator[Row]:
    with ExitStack() as stack:
        file = reading.file
        # Parquet that is compressed inside is often called .parquet.gz too.
        if reading.compression and not _starts_with(file, _PARQUET_MAGIC):
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(reading.stream(), file)
        if reading.format == "parquet":
            batches = _parquet_batches(reading, file)
        else:
            batches = _arrow_batches(file)
        for number, cells in enumerate(cells_of(batches, reading.index), start=1):
            yield reading.row(number, cells)


def cells_of(batches: Iterable[pa.RecordBatch | pa.Table], file_index: int) -> Iterator[Cells]:
    for batch in batches:
        require_distinct(batch.schema.names, file_index)
        nested = [field for field in batch.schema if pa.types.is_nested(field.type) or _is_json(field.type)]
        for start in range(0, len(batch), BATCH_ROWS):
            for cells in batch.slice(start, BATCH_ROWS).to_pylist():
                for field in nested:
                    cells[field.name] = _as_written(cells[field.name], field.type)
                yield cells


def require_distinct(names: Iterable[str], file_index: int) -> None:
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise RowError(f"two columns are called {shown(repeated[0])}. Rename one.", (file_index, 0))


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Removes the nulls with which Arrow gives all objects of a column the same keys. A chat would show them."""
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {key: _as_written(inner, kind[key].type) for key, inner in value.items() if inner is not None}
    if pa.types.is_map(kind):
        return {key: _as_written(inner, kind.item_type) for key, inner in value}
    if isinstance(value, list):
        return [_as_written(inner, kind.value_type) for inner in value]
    return value


def _is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def _parquet_batches(reading: Reading, file: Any) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    rows = 0
    for batch in table.iter_batches(BATCH_ROWS):
        rows += len(batch)
        reading.progress = rows / table.metadata.num_rows
        yield batch


def _arrow_batches(file: Any) -> Iterator[pa.RecordBatch]:
    if _starts_with(file, _ARROW_FILE_MAGIC):
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(pa.ipc.open_stream(file))


def _starts_with(file: Any, magic: bytes) -> bool:
    file.seek(0)
    start = file.read(len(magic))
    file.seek(0)
    return start == magic
