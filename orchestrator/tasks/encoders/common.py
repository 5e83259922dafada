"""What the encoders of all tasks share."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.examples import ID_COLUMNS, shard_schema
from orchestrator.data.rows import Row, RowError
from orchestrator.data.tally import Tally
from orchestrator.tasks.encoders.limits import Limits
from orchestrator.tasks.encoders.tokens import Tokens

CAUSAL_SCHEMA = shard_schema(input_ids=pa.int32(), trained=pa.bool_())
SEQ2SEQ_SCHEMA = shard_schema(input_ids=pa.int32(), target_ids=pa.int32())

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\xa0\ufeff\ufffd]")


def origin(row: Row, content: str, tokens: int = 0) -> tuple[int, ...]:
    """Returns an item of the column `origins`. Rows with the same content are duplicates."""
    content_hash = hashlib.blake2b(content.encode(), digest_size=8).digest()
    return (*row.place, int.from_bytes(content_hash), row.stands_for, tokens)


def batch_of(examples: Sequence[tuple[Any, ...]], schema: pa.Schema) -> pa.RecordBatch:
    """Builds a batch. Each example has the schema's columns in order: numbers, lists, and masks as bytes of 0 and 1."""
    columns = zip(*examples, strict=True) if examples else [()] * len(schema)
    arrays = [_column(values, field.type) for values, field in zip(columns, schema, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind != pa.list_(pa.bool_()):
        return pa.array(values, kind)
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.frombuffer(b"".join(values), dtype=bool))


def screen(text: str, row: Row, tally: Tally) -> None:
    """Refuses text that no tokenizer takes, and notes text that is not what it looks like."""
    if _INVISIBLE.search(text):
        tally.note("invisible", row.place)
    tally.counts["characters"] += len(text)
    if text.isascii():
        return
    try:
        tally.counts["bytes_past_ascii"] += len(text.encode()) - len(text)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise RowError(f"the text has {half}, half of an emoji that was cut in two. Remove it.", row.place) from None
    if not unicodedata.is_normalized("NFC", text):
        tally.note("decomposed", row.place)


def vetted(batches: Iterable[pa.RecordBatch], tokens: Tokens, limits: Limits, tally: Tally) -> Iterable[pa.RecordBatch]:
    """Refuses tokens that the model lacks, and counts those that the tokenizer lacks."""
    for batch in batches:
        for ids in (batch[name] for name in ID_COLUMNS if name in batch.schema.names):
            limits.require_known(ids, tokens)
            if tokens.unknown is not None:
                tally.counts["unknown_tokens"] += int(np.count_nonzero(ids.flatten().to_numpy() == tokens.unknown))
        yield batch
