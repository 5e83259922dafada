"""Refuses a teacher that would read the student's examples as other text, or could not read them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.encoding import Encoder
from orchestrator.data.examples import ID_COLUMNS
from orchestrator.data.rows import Row
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import JobError, about_the_teacher
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.limits import Limits

_REMEDY = "Choose a teacher of the student's family. Or train with sft on answers that this one has written."


class WithinTeacher:
    """Wraps an encoder. Relatives often differ in a few reserved tokens, which matter only where the data has them."""

    def __init__(self, encoder: Encoder, job: Job, inputs: ModelInputs) -> None:
        from orchestrator.models.config import load_config, load_tokenizer

        assert job.teacher
        with about_the_teacher():
            config, tokenizer = load_config(job.teacher), load_tokenizer(job.teacher)
        self._name = job.teacher.path
        if config.is_encoder_decoder != inputs.config.is_encoder_decoder:
            raise JobError(f"task.teacher: only one of it and the student is an encoder-decoder model. {_REMEDY}")
        limits = Limits.of(config)
        self._positions = limits.positions
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        self._unlike = {
            number: (token, known.get(number))
            for token, number in inputs.tokenizer.get_vocab().items()
            if known.get(number) != token or number >= (limits.vocabulary or np.inf)
        }
        if ordinary := self._unlike.keys() - inputs.tokenizer.added_tokens_decoder.keys():
            raise self._means_another(min(ordinary))
        self._encoder = encoder
        self.joins_rows = encoder.joins_rows
        self.identity = key_of(encoder.identity, sorted(self._unlike), self._positions)

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        return self._encoder.encode(rows, records, tally)

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        for batch in self._encoder.finish(batches, tally):
            for ids in (batch[name] for name in ID_COLUMNS if name in batch.schema.names):
                self._require_readable(ids)
            yield batch

    def _require_readable(self, ids: pa.ListArray) -> None:
        if used := self._unlike.keys() & set(ids.flatten().unique().to_pylist()):
            raise self._means_another(min(used))
        longest = int(np.diff(ids.offsets.to_numpy()).max(initial=0))
        if self._positions and longest > self._positions:
            raise JobError(
                f"task.teacher: an example has {longest:,} tokens, but {self._name} has only {self._positions:,} "
                "positions. Lower data.max_length to that."
            )

    def _means_another(self, number: int) -> JobError:
        own, other = self._unlike[number]
        meaning = "nothing" if other in (None, own) else repr(other)
        return JobError(
            f"task.teacher: token {number:,} is {own!r} to the student, and {meaning} to {self._name}. {_REMEDY}"
        )
