"""Encodes texts for a head that reads each as a whole, in the tokens that the tokenizer alone would give it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.examples import shard_schema
from orchestrator.data.rows import Row
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.tasks.encoders.common import batch_of, origin, screen, vetted
from orchestrator.tasks.encoders.limits import Fitting
from orchestrator.tasks.encoders.tokens import Tokens

if TYPE_CHECKING:
    from orchestrator.tasks.encoders import ModelInputs


class WholeTexts:
    """What the encoders of all tasks with a head share."""

    joins_rows = False

    def __init__(self, inputs: "ModelInputs", spec: DataSpec) -> None:
        needs_end = inputs.config.is_encoder_decoder  # its head reads the end token
        self.tokens = Tokens(inputs.tokenizer, needs_end)
        self.limits = inputs.limits
        self.fitting = Fitting.of(spec, self.limits)
        self.suffix = self.tokens.suffix
        if needs_end and not self.suffix:
            self.suffix = [self.tokens.end]
        self.identity = key_of(self.tokens.identity, self.limits.vocabulary, self.fitting, needs_end)

    def framed(self, ids: list[int]) -> list[int]:
        return (self.tokens.missing_prefix(ids) + ids + self.suffix) or [self.tokens.end]

    def cut(self, framed: list[int]) -> list[int]:
        """Cuts a text to `max_length`, and keeps its closing tokens."""
        if len(framed) <= self.fitting.max_length:
            return framed
        return framed[: max(self.fitting.max_length - len(self.suffix), 0)] + self.suffix

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        return vetted(batches, self.tokens, self.limits, tally)


class LabelledTexts(WholeTexts, ABC):
    """Encodes one text for each row, with one more column for what the head should give."""

    target_field: pa.Field

    @abstractmethod
    def target(self, row: Row, record: Any, tally: Tally) -> Any: ...

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        for row, record in zip(rows, records, strict=True):
            screen(record.text, row, tally)
        encodings = self.tokens.encode([record.text for record in records], tally)
        examples = []
        for row, record, encoding in zip(rows, records, encodings, strict=True):
            target = self.target(row, record, tally)
            ids = self.framed(encoding.ids)
            tally.lengths[len(ids)] += 1
            if not self.fitting.keeps(len(ids), row.place, tally):
                continue
            if len(ids) > self.fitting.max_length:
                tally.note("truncated", row.place)
                ids = self.cut(ids)
            if not record.text.strip():
                tally.note("empty_text", row.place)
            examples.append((len(ids), 0, 1, ids, [origin(row, record.text)], target))
        return batch_of(examples, shard_schema(input_ids=pa.int32()).append(self.target_field))
