"""A task of the user's: its own `encode`, checked and stored like any other's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.examples import ID_COLUMNS, ORIGINS, SEQUENCES, SIZE_COLUMNS, shard_schema
from orchestrator.data.rows import Row, RowError, shown
from orchestrator.data.tally import Tally
from orchestrator.spec.extensions import describe_fault
from orchestrator.spec.job import Job
from orchestrator.tasks.custom.interface import users_task
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.common import batch_of, origin, vetted
from orchestrator.tasks.encoders.limits import Fitting
from orchestrator.tasks.encoders.tokens import Tokens

_RESERVED = {*SIZE_COLUMNS, ORIGINS, SEQUENCES, "attention_mask"} - {"weight"}
_RESERVED_WITH_HEAD = {"outputs"}
_RESERVED_WITH_PACKING = {"hidden_states", "example_ids"}
_OTHER_KEYS = "the task's encode gives other keys, or a number in place of a list, than for earlier rows."

Arrays = dict[str, np.ndarray]


class CustomEncoder:
    joins_rows = False

    def __init__(self, job: Job, inputs: ModelInputs) -> None:
        self._task = job.task
        self._imports = job.imports
        self._tokenizer = inputs.tokenizer
        self._tokens = Tokens(inputs.tokenizer, needs_end=False)
        self._limits = inputs.limits
        self._fitting = Fitting.of(job.data, self._limits)
        self._reserved = set(_RESERVED)
        if job.task_kind.head:
            self._reserved |= _RESERVED_WITH_HEAD
        if job.task_kind.supports_packing:
            self._reserved |= _RESERVED_WITH_PACKING
        code = [file.text for file in job.imports]
        template = inputs.tokenizer.chat_template
        self.identity = key_of(job.task, code, self._tokens.identity, template, self._limits, self._fitting)

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        task = users_task(self._task, self._imports)
        examples = []
        schema = None
        for row, cells in zip(rows, records, strict=True):
            try:
                arrays = _checked(task.encode(cells, self._tokenizer), self._reserved)
            except RowError as error:
                raise RowError(error.reason, row.place) from None
            except Exception as error:
                raise RowError(describe_fault(error, self._imports), row.place) from None
            weight = int(arrays.pop("weight", 1))
            schema = schema or _schema(arrays)
            if schema != _schema(arrays):
                raise RowError(_OTHER_KEYS, row.place)
            if fitted := self._fitted(arrays, row, tally):
                values = {name: array.tolist() for name, array in fitted.items()}
                values[ORIGINS] = [origin(row, repr(values))]
                values["length"] = len(values["input_ids"])
                values["target_length"] = len(values.get("target_ids", ()))
                values["weight"] = weight
                examples.append(tuple(values[name] for name in schema.names))
        return batch_of(examples, schema or shard_schema())

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        schema = None
        for batch in vetted(batches, self._tokens, self._limits, tally):
            schema = schema or batch.schema
            if schema != batch.schema:
                raise RowError(_OTHER_KEYS)
            yield batch

    def _fitted(self, arrays: Arrays, row: Row, tally: Tally) -> Arrays | None:
        """Cuts every list at `max_length`. Returns None for a row that is dropped."""
        longest = max(len(arrays.get(name, ())) for name in ID_COLUMNS)
        tally.lengths[longest] += 1
        if not self._fitting.keeps(longest, row.place, tally):
            return None
        if longest > self._fitting.max_length:
            tally.note("truncated", row.place)
        return {name: array[: self._fitting.max_length] if array.ndim else array for name, array in arrays.items()}


def _checked(encoded: Any, reserved: set[str]) -> Arrays:
    """Turns what the user's `encode` gave into arrays, or says what is wrong with it."""
    if not isinstance(encoded, Mapping) or not np.ndim(encoded.get("input_ids", 0)) or not len(encoded["input_ids"]):
        raise RowError(f"the task's encode gave {shown(encoded)}, not a dict with a list of one or more input_ids.")
    arrays = {name: np.asarray(encoded[name]) for name in sorted(encoded)}
    for name, array in arrays.items():
        if name in reserved:
            raise RowError(f"the task's encode gave '{name}', which is made for it. Leave that out, or rename it.")
        must_be_whole = name == "weight" or name.endswith("_ids")
        dtype_kinds = "iu" if must_be_whole else "biuf"
        if array.ndim > 1 or array.dtype.kind not in dtype_kinds or not np.isfinite(array).all():
            wanted = "whole" if must_be_whole else "finite"
            raise RowError(f"the task's encode gave {name} = {shown(encoded[name])}. Give {wanted} numbers, unnested.")
    if "weight" in arrays and (arrays["weight"].ndim or arrays["weight"] < 1):
        raise RowError(f"the task's encode gave the weight {shown(encoded['weight'])}. Give a whole number from 1 up.")
    return {name: array if name.endswith("_ids") else array.astype(np.float32) for name, array in arrays.items()}


def _schema(arrays: Arrays) -> pa.Schema:
    types = {name: pa.int32() if name.endswith("_ids") else pa.float32() for name in arrays}
    lists = {name: types[name] for name, array in arrays.items() if array.ndim}
    numbers = [(name, types[name]) for name, array in arrays.items() if not array.ndim]
    return pa.schema([*shard_schema(**lists), *numbers])
