"""The `sft` task: completions and the assistant's turns are learned, prompts are not."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.chats import Chat
from orchestrator.data.layouts.conversations import exchange
from orchestrator.data.layouts.records import Pair
from orchestrator.data.rows import Place, Row, RowError
from orchestrator.data.tally import Tally
from orchestrator.spec.data import DataSpec
from orchestrator.tasks.encoders.chat import ChatFormat, Passage
from orchestrator.tasks.encoders.common import batch_of, origin, screen, vetted
from orchestrator.tasks.encoders.limits import Fitting, Limits
from orchestrator.tasks.encoders.tokens import Tokens

Example = tuple[int, int, int, list[int], Any]
"""The columns of a shard, up to the origins."""


class Tokenized(NamedTuple):
    length: int
    """In an encoder-decoder model, of the longer side."""
    input_ids: list[int]
    answer: Any
    """The mask of trained tokens, or the ids of the target."""
    splits_token: bool = False
    """Whether the user's prompt and answer, read as one text, would have a token in common."""


class SupervisedEncoder(ABC):
    joins_rows = False
    schema: pa.Schema

    def __init__(
        self, tokens: Tokens, limits: Limits, chat_format: ChatFormat, spec: DataSpec, keeps_prompts: bool = True
    ) -> None:
        """With `keeps_prompts`, a prompt has its tokens of inference whatever follows. Runs of format 1 lack that."""
        self._keeps_prompts = keeps_prompts
        self._tokens = tokens
        self._limits = limits
        self._chat_format = chat_format
        self.fitting = Fitting.of(spec, limits)
        self._max_length = self.fitting.max_length
        self.pairs_are_chats = spec.asks_for_chats
        settings = (self.fitting, self.pairs_are_chats, limits.vocabulary, keeps_prompts)
        self.identity = key_of("sft", self.schema.names, tokens.identity, chat_format.identity, settings)

    @abstractmethod
    def tokenized(self, passages: list[Passage], tally: Tally) -> Iterator[list[Tokenized]]:
        """For each passage its example or, where one sequence of tokens cannot serve all its turns, one for each."""

    @abstractmethod
    def example(self, tokenized: Tokenized) -> Example | None:
        """Cut to `max_length`. None if nothing is left to learn."""

    @abstractmethod
    def without_start(self, answers: list[Tokenized]) -> list[Tokenized]:
        """With as much cut from the start of their common prompt as makes all fit. Empty if that is too much."""

    @abstractmethod
    def prompt_ids(self, prompt: str, is_chat: bool, place: Place, tally: Tally) -> list[int]:
        """The tokens from which the model is to write an answer."""

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        passages, drafts = [], []
        for row, record in zip(rows, records, strict=True):
            of_row = self.passages(row, record, tally)
            text = of_row[0].text if len(of_row) == 1 else "".join(passage.text for passage in of_row)
            screen(text, row, tally)
            passages += of_row
            drafts.append((row.place, len(of_row), [origin(row, text)]))
        tokenized, examples = self.tokenized(passages, tally), []
        for place, count, origins in drafts:
            for example in self._fitted(list(chain.from_iterable(islice(tokenized, count))), place, tally):
                examples.append((*example, origins))
                origins = []
        return batch_of(examples, self.schema)

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        return vetted(batches, self._tokens, self._limits, tally)

    def passages(self, row: Row, record: Pair | Chat, tally: Tally) -> list[Passage]:
        if isinstance(record, Chat):
            return self._chat_passages(row, record, tally)
        if self.pairs_are_chats:
            return self._chat_passages(row, Chat(exchange(*record), trained=[1]), tally)
        prompt, completion = record
        tally.counts["bare"] += 1
        if not completion.strip():
            tally.note("empty_answer", row.place)
        return [Passage(prompt + completion, [(len(prompt), len(prompt) + len(completion))], False)]

    def _chat_passages(self, row: Row, chat: Chat, tally: Tally) -> list[Passage]:
        def is_overlong(prompt: str) -> bool:
            screen(prompt, row, Tally())
            return len(self._tokens.encode([prompt])[0]) > self._max_length

        try:
            passages, remarks, unread = self._chat_format.rendered(chat, is_overlong)
        except RowError as error:
            raise RowError(error.reason, row.place) from None
        passages = self._separated(passages)
        tally.counts["chats"] += 1
        tally.unread_keys.update(unread)
        for kind in sorted(remarks | chat.remarks):
            tally.note(kind, row.place)
        if chat.trained and chat.trained[-1] < len(chat.messages) - 1:
            tally.note("closing_turns", row.place)
        if any(not chat.messages[i]["content"].strip() and "tool_calls" not in chat.messages[i] for i in chat.trained):
            tally.note("empty_answer", row.place)
        if chat.trained[:1] == [0]:
            tally.note("opening_turn", row.place)
        if len(passages) > 1:
            tally.note("split_chat", row.place)
        return passages

    def _separated(self, passages: list[Passage]) -> list[Passage]:
        """One passage for each example."""
        return passages

    def _fitted(self, pieces: list[Tokenized], place: Place, tally: Tally) -> list[Example]:
        """The examples of one row. A row that loses tokens is noted once."""
        longest, splits_token = 0, False
        for piece in pieces:
            tally.lengths[piece.length] += 1
            longest, splits_token = max(longest, piece.length), splits_token or piece.splits_token
        if splits_token:
            tally.note("split_token", place)
        if not self.fitting.keeps(longest, place, tally):
            return []
        is_overlong = longest > self._max_length
        examples = list(filter(None, map(self.example, pieces)))
        if not examples:
            tally.note("no_room" if is_overlong else "no_answer", place)
        elif is_overlong:
            tally.note("truncated", place)
        return examples
