"""Encodes a text with the index of its label."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.columns import folded, listed
from orchestrator.data.examples import shard_schema
from orchestrator.data.rows import Row, RowError, shown
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.spec.task_kinds import MOST_LABELS
from orchestrator.tasks.encoders.common import batch_of, origin, screen, vetted
from orchestrator.tasks.encoders.limits import Fitting, Limits
from orchestrator.tasks.encoders.tokens import Tokens

SCHEMA = shard_schema(input_ids=pa.int32()).append(pa.field("label", pa.int32()))


class ClassificationEncoder:
    joins_rows = False

    def __init__(self, tokens: Tokens, limits: Limits, spec: DataSpec, labels: list[str], needs_end: bool) -> None:
        """With `needs_end`, each text ends in the end token, where an encoder-decoder model's head reads it."""
        self._tokens = tokens
        self._limits = limits
        self._fitting = Fitting.of(spec, limits)
        self._numbers = {label: number for number, label in enumerate(labels)}
        self._suffix = tokens.suffix
        if needs_end and not self._suffix:
            self._suffix = [tokens.end]
        self.identity = key_of("classification", tokens.identity, limits.vocabulary, self._fitting, labels, needs_end)

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        for row, record in zip(rows, records, strict=True):
            screen(record.text, row, tally)
        encodings = self._tokens.encode([record.text for record in records], tally)
        examples = []
        for row, (text, label), encoding in zip(rows, records, encodings, strict=True):
            number = 0 if label is None else self._number(label, row, tally)
            opened = self._tokens.missing_prefix(encoding.ids) + encoding.ids
            ids = (opened + self._suffix) or [self._tokens.end]
            tally.lengths[len(ids)] += 1
            if not self._fitting.keeps(len(ids), row.place, tally):
                continue
            if len(ids) > self._fitting.max_length:
                tally.note("truncated", row.place)
                ids = opened[: max(self._fitting.max_length - len(self._suffix), 0)] + self._suffix
            if not text.strip():
                tally.note("empty_text", row.place)
            examples.append((len(ids), 0, 1, ids, [origin(row, text)], number))
        return batch_of(examples, SCHEMA)

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        return vetted(batches, self._tokens, self._limits, tally)

    def _number(self, label: str, row: Row, tally: Tally) -> int:
        if label in self._numbers:
            tally.note_label(label, row.place)
            return self._numbers[label]
        if alike := [known for known in self._numbers if spelling_of(known) == spelling_of(label)]:
            problem = f"differs from the training label {shown(alike[0])} only in case or spaces. Correct it"
        else:
            problem = f"is not one that the model is trained on ({listed(self._numbers)}). Correct it, drop the row"
        raise RowError(f"the label {shown(label)} {problem}, or rename it with data.label_map.", row.place)


class LabelCensus:
    """Counts the labels and makes no examples. As an encoder, it has its result cached."""

    joins_rows = False
    identity = key_of("labels")

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        for row, record in zip(rows, records, strict=True):
            screen(record.label, row, Tally())
            tally.note_label(record.label, row.place)
        return batch_of([], SCHEMA)

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        for batch in batches:
            if len(tally.labels) > MOST_LABELS:
                raise RowError(f"there are more than {MOST_LABELS:,} labels. Name the column of labels in data.label.")
            yield batch


def spelling_of(label: str) -> str:
    """Returns the same text for labels that differ only in case or spaces."""
    return "".join(folded(label).split())
