"""Encodes each answer with its prompt as one whole text, in the tokens that it has where the saved model is used.

A chat is all that the template writes for it. A bare text gets the tokenizer's own special tokens, and no others.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.chats import Chat
from orchestrator.data.examples import SEQUENCES, shard_schema
from orchestrator.data.layouts.records import Pair, Ranked
from orchestrator.data.rows import Row, RowError
from orchestrator.data.tally import Tally
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.chat import ChatFormat, Passage
from orchestrator.tasks.encoders.common import batch_of, origin, screen
from orchestrator.tasks.encoders.supervised import CausalEncoder
from orchestrator.tasks.encoders.tokens import end_tokens
from orchestrator.tasks.encoders.whole_texts import WholeTexts

MARGIN = "margin"
_SCHEMA = pa.schema([*shard_schema(input_ids=pa.int32()), (SEQUENCES, pa.list_(pa.int32())), (MARGIN, pa.float32())])


class RewardEncoder(WholeTexts):
    def __init__(self, job: Job, inputs: ModelInputs, keeps_every_row: bool = False) -> None:
        super().__init__(inputs, job.data)
        chat_format = ChatFormat(inputs.tokenizer, end_tokens(job.model, inputs.config), "as written")
        self._writer = CausalEncoder(self.tokens, self.limits, chat_format, job.data)
        self._keeps_every_row = keeps_every_row
        self.identity = key_of("whole answers", self.identity, self._writer.identity, keeps_every_row)

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        passages = [self._passages(row, record, tally) for row, record in zip(rows, records, strict=True)]
        encodings = iter(self.tokens.encode([passage.text for passage in chain.from_iterable(passages)], tally))
        examples = []
        for row, record, of_row in zip(rows, records, passages, strict=True):
            ids = [encoding.ids for encoding in islice(encodings, len(of_row))]
            # A chat template writes a decoder's special tokens itself, and knows nothing of an encoder's.
            sequences = ids if of_row[0].is_chat and not self.suffix else list(map(self.framed, ids))
            longest = max(map(len, sequences))
            tally.lengths[longest] += 1
            if not self.fitting.keeps(longest, row.place, tally):
                continue
            if longest > self.fitting.max_length:
                sequences = list(map(self.cut, sequences))
                if sequences[0] in sequences[1:] and not self._keeps_every_row:
                    tally.note("no_room", row.place)
                    continue
                tally.note("truncated", row.place)
            if sequences[0] in sequences[1:]:
                tally.note("same_answers", row.place)
            lengths = list(map(len, sequences))
            origins = [origin(row, "".join(passage.text for passage in of_row))]
            tokens = list(chain.from_iterable(sequences))
            examples.append((max(lengths), 0, len(sequences), tokens, origins, lengths, record.margin))
        return batch_of(examples, _SCHEMA)

    def _passages(self, row: Row, record: Ranked, tally: Tally) -> list[Passage]:
        of_row = Tally()
        passages = [self._whole(row, text, of_row) for text in record.texts]
        screen("".join(passage.text for passage in passages), row, tally)
        tally.add_once(of_row, row.place)
        return passages

    def _whole(self, row: Row, text: str | Pair | Chat, tally: Tally) -> Passage:
        if isinstance(text, str):
            return Passage(text, [], is_chat=False)
        if isinstance(text, Chat):
            text = text._replace(trained=text.trained[-1:])
        passages = self._writer.passages(row, text, tally)
        if not passages:
            raise RowError("it has no answer of the assistant's after a prompt. Add it, or drop the row.", row.place)
        return passages[-1]
