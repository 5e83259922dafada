"""Encodes a text with the index of its label, or with those of its labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.columns import folded, listed
from orchestrator.data.examples import shard_schema
from orchestrator.data.layouts.records import Labelled, MultiLabelled
from orchestrator.data.rows import Row, RowError, shown
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.spec.task_keys import MOST_LABELS
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.common import batch_of, screen
from orchestrator.tasks.encoders.whole_texts import LabelledTexts

LABEL_IDS = "label_ids"
"""The column of a multi-label example that lists its labels."""

_NOTATION = "lists of "


class _WithLabels(LabelledTexts):
    def __init__(self, inputs: ModelInputs, spec: DataSpec, labels: list[str]) -> None:
        super().__init__(inputs, spec)
        self._labels = labels
        self._numbers = {label: number for number, label in enumerate(labels)}
        self.identity = key_of(self.target_field.name, self.identity, labels)

    def _number(self, label: str, row: Row, tally: Tally) -> int:
        if label in self._numbers:
            tally.note_label(label, row.place)
            return self._numbers[label]
        if alike := [known for known in self._numbers if spelling_of(known) == spelling_of(label)]:
            problem = f"differs from the training label {shown(alike[0])} only in case or spaces. Correct it"
        else:
            problem = f"is not one that the model is trained on ({listed(self._numbers)}). Correct it, drop the row"
        raise RowError(f"the label {shown(label)} {problem}, or rename it with data.label_map.", row.place)


class ClassificationEncoder(_WithLabels):
    target_field = pa.field("label", pa.int32())

    def target(self, row: Row, record: Labelled, tally: Tally) -> int:
        return 0 if record.label is None else self._number(record.label, row, tally)


class MultiLabelEncoder(_WithLabels):
    target_field = pa.field(LABEL_IDS, pa.list_(pa.int32()))

    def target(self, row: Row, record: MultiLabelled, tally: Tally) -> list[int]:
        _count_notation(record, tally)
        labels = record.labels
        if record.marks == len(self._labels):  # the job may have named the positions in `task.labels`
            labels = [self._labels[int(it)] if it.isdecimal() and it not in self._numbers else it for it in labels]
        return [self._number(label, row, tally) for label in labels]

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        yield from super().finish(batches, tally)
        _require_one_notation(tally)


class LabelCensus:
    """Counts the labels and makes no examples. As an encoder, it has its result cached."""

    joins_rows = False
    identity = key_of("labels")

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        for row, record in zip(rows, records, strict=True):
            if isinstance(record, MultiLabelled):
                _count_notation(record, tally)
            for label in record.labels if isinstance(record, MultiLabelled) else [record.label]:
                screen(label, row, Tally())
                tally.note_label(label, row.place)
        return batch_of([], shard_schema(input_ids=pa.int32()))

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        for batch in batches:
            if len(tally.labels) > MOST_LABELS:
                raise RowError(f"there are more than {MOST_LABELS:,} labels. Name the column of labels in data.label.")
            yield batch
        _require_one_notation(tally)


def _count_notation(record: MultiLabelled, tally: Tally) -> None:
    if record.marks:
        tally.counts[f"{_NOTATION}{record.marks:,} marks"] += 1
    elif record.labels:
        tally.counts[f"{_NOTATION}the names or indices of labels"] += 1


def _require_one_notation(tally: Tally) -> None:
    """A row that was read in the other notation would have wrong labels. [0, 1] is a valid list in both."""
    notations = [kind.removeprefix(_NOTATION) for kind in tally.counts if kind.startswith(_NOTATION)]
    if len(notations) > 1:
        raise RowError(
            f"some rows' lists read as {notations[0]}, and others as {notations[1]}. List each row's labels by name, "
            "or give every row one true or false for each label."
        )


def spelling_of(label: str) -> str:
    """Returns the same text for labels that differ only in case or spaces."""
    return "".join(folded(label).split())
