"""The `text` task: documents are joined with end tokens and cut into blocks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from tokenizers import Encoding

from orchestrator.data.cache import key_of
from orchestrator.data.encoding import Encoder
from orchestrator.data.examples import ORIGINS
from orchestrator.data.excerpts import Excerpt, excerpts
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.records import Layout, LayoutRequest, LayoutRules, Names
from orchestrator.data.rows import Cells, Row
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import JobError
from orchestrator.spec.job import Job
from orchestrator.tasks.definition import PROMPTS, TaskDefinition
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.common import CAUSAL_SCHEMA, origin, screen, vetted
from orchestrator.tasks.encoders.limits import BLOCK_LENGTH, Limits, length_limit
from orchestrator.tasks.encoders.tokens import Tokens, token_at
from orchestrator.tasks.guessing import Columns, Guess

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from orchestrator.tasks.base import Objective

_ORIGINS_TYPE = CAUSAL_SCHEMA.field(ORIGINS).type
_DOCUMENT_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), ORIGINS: _ORIGINS_TYPE.value_type})


def _document_layout(request: LayoutRequest, names: Names) -> Layout:
    template = request.template("text")
    fill = template.bind(names)

    def read(cells: Cells) -> str | Excerpt:
        if isinstance(cells.get("text"), Excerpt):
            return cells["text"]
        return fill(cells)

    return Layout("text", read, template.columns(names))


class Text(TaskDefinition):
    layout = LayoutRules("text", _document_layout, reads_whole_files=True)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        if inputs.config.is_encoder_decoder:
            raise JobError(
                f"{job.model.path} is an encoder-decoder model, which needs a source for each target and cannot "
                "learn plain text. Use task: sft, or a decoder-only model."
            )
        return TextEncoder(Tokens(inputs.tokenizer), inputs.limits, length_limit(job, inputs.config) or BLOCK_LENGTH)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.next_token import next_token

        return next_token(config, packing)

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        if columns.fit(self.layout):
            yield Guess(0, {})  # the other tasks' files often have a column of this name too

    def prediction_layouts(self, job: Job, keys: dict[str, Any], has_chat_template: bool) -> Layouts:
        """A row's text is the prompt that the model continues."""
        return Layouts(PROMPTS, {"prompt": keys.get("text", "{text}")}, has_chat_template, needs_labels=False)


DEFINITION = Text()


class TextEncoder:
    joins_rows = True

    def __init__(self, tokens: Tokens, limits: Limits, max_length: int) -> None:
        if max_length < 2:
            raise JobError("data.max_length is 1, but a block needs a token to read and a token to predict.")
        if limits.positions and max_length > limits.positions:
            raise JobError(
                f"data.max_length is {max_length:,}, but the model has only {limits.positions:,} positions. Lower it."
            )
        self._tokens = tokens
        self._limits = limits
        self._block = max_length
        self.identity = key_of("text", tokens.identity, limits.vocabulary, max_length)

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        """Gives one run of tokens for each row. Only `finish` knows where the blocks begin."""
        documents = []
        contents = []
        for row, record in zip(rows, records, strict=True):
            if isinstance(record, str) and not record.strip():
                tally.note("empty", row.place)
                continue
            if isinstance(record, Excerpt):
                parts = [record]
                text = "".join(record)
            else:
                parts = list(excerpts([record]))
                text = record
            screen(text, row, tally)
            documents.append(parts)
            contents.append((row, text))
        encodings = iter(self._tokens.encode(["".join(part) for parts in documents for part in parts], tally))
        runs = []
        for parts in documents:
            run: list[int] = []
            for part in parts:
                run += self._framed(part, self._own_ids(part, next(encodings)))
            runs.append(run)
        origins = [origin(row, text, len(run)) for (row, text), run in zip(contents, runs, strict=True)]
        return pa.RecordBatch.from_pydict({"input_ids": runs, ORIGINS: origins}, _DOCUMENT_SCHEMA)

    def _own_ids(self, excerpt: Excerpt, encoding: Encoding) -> list[int]:
        """Leaves out the tokens of the context. Context that shares a token with the text cannot be used."""
        start, shares_first = 0, False
        if excerpt.before:
            start, shares_first = token_at(encoding, len(excerpt.before))
        end, shares_last = len(encoding), False
        if excerpt.after:
            end, shares_last = token_at(encoding, len(excerpt.before) + len(excerpt.text))
        if not (shares_first or shares_last):
            return encoding.ids[start:end]
        narrower = excerpt._replace(before="") if shares_first else excerpt._replace(after="")
        return self._own_ids(narrower, self._tokens.encode(["".join(narrower)])[0])

    def _framed(self, excerpt: Excerpt, ids: list[int]) -> list[int]:
        """Adds the start tokens to a document's first excerpt, and the end token to its last."""
        is_ended = ids[-1:] == [self._tokens.end]
        if not excerpt.before:
            ids = self._tokens.missing_prefix(ids) + ids
        if not (excerpt.after or is_ended):
            ids = [*ids, self._tokens.end]
        return ids

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterator[pa.RecordBatch]:
        ids = np.empty(0, np.int32)  # what has not yet filled a block
        origins = pa.array([], _ORIGINS_TYPE.value_type)  # the rows that begin in it
        starts = np.empty(0, np.int64)  # where each of them begins
        for batch in vetted(batches, self._tokens, self._limits, tally):
            runs = batch["input_ids"]
            origins = pa.concat_arrays([origins, batch[ORIGINS]])
            starts = np.concatenate([starts, len(ids) + runs.offsets.to_numpy()[:-1]])
            ids = np.concatenate([ids, runs.flatten().to_numpy()])
            full = len(ids) - len(ids) % self._block
            begun = int(np.searchsorted(starts, full))
            yield self._blocks(ids[:full], origins[:begun], starts[:begun], tally)
            ids, origins, starts = ids[full:], origins[begun:], starts[begun:] - full
        if len(ids) > 1:  # a last token alone is an end token, with nothing to predict it from
            yield self._blocks(ids, origins, starts, tally)

    def _blocks(self, ids: np.ndarray, origins: pa.Array, starts: np.ndarray, tally: Tally) -> pa.RecordBatch:
        edges = np.append(np.arange(0, len(ids), self._block), len(ids)).astype(np.int32)
        lengths = np.diff(edges)
        tally.lengths.update(lengths.tolist())
        trained = np.ones(len(ids), dtype=bool)
        trained[edges[:-1]] = False
        columns = {
            "length": lengths,
            "target_length": np.zeros_like(lengths),
            "weight": lengths - 1,
            "input_ids": pa.ListArray.from_arrays(edges, ids),
            "trained": pa.ListArray.from_arrays(edges, trained),
            ORIGINS: pa.ListArray.from_arrays(np.searchsorted(starts, edges).astype(np.int32), origins),
        }
        return pa.RecordBatch.from_pydict(columns, CAUSAL_SCHEMA)
