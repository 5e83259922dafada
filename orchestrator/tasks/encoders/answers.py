"""Encodes a prompt with each of its several answers as one example, and a judged answer as one of its own.

Each is tokenized as in supervised training.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from orchestrator.data.cache import key_of
from orchestrator.data.chats import Chat
from orchestrator.data.examples import SEQUENCES
from orchestrator.data.layouts.records import Judged, Pair, Preference, Question
from orchestrator.data.rows import Place, Row, RowError
from orchestrator.data.tally import Tally
from orchestrator.tasks.encoders.chat import Passage
from orchestrator.tasks.encoders.chat.rendering import OTHER_TEMPLATE
from orchestrator.tasks.encoders.common import batch_of, origin, screen
from orchestrator.tasks.encoders.supervised import Example, SupervisedEncoder, Tokenized

_SEVERAL_TEXTS = f"an answer of several turns is not one text for this model. Keep one turn. {OTHER_TEMPLATE}"


class AnswersEncoder:
    joins_rows = False

    def __init__(self, single: SupervisedEncoder, task: str) -> None:
        self._single = single
        self._is_seq2seq = "target_ids" in single.schema.names
        self._schema = single.schema.append(pa.field(SEQUENCES, pa.list_(pa.int32())))
        self._schema = self._schema.append(pa.field("label", pa.int32()))
        self.identity = key_of(task, single.identity)

    def encode(self, rows: Sequence[Row], records: Sequence[Any], tally: Tally) -> pa.RecordBatch:
        passages = [self._passages(row, record, tally) for row, record in zip(rows, records, strict=True)]
        tokenized = self._single.tokenized(list(chain.from_iterable(passages)), tally)
        examples: list[tuple[Any, ...]] = []
        for row, record, of_row in zip(rows, records, passages, strict=True):
            pieces = list(chain.from_iterable(islice(tokenized, len(of_row))))
            is_question = isinstance(record, Question)
            if len(pieces) > len(of_row):
                raise RowError(_SEVERAL_TEXTS, row.place)
            if answers := self._fitted(pieces, is_question, row.place, tally):
                content = "".join(passage.text for passage in of_row)
                examples += self._examples(record, answers, origin(row, content), tally)
        return batch_of(examples, self._schema)

    def finish(self, batches: Iterable[pa.RecordBatch], tally: Tally) -> Iterable[pa.RecordBatch]:
        return self._single.finish(batches, tally)

    def _examples(
        self, record: Question | Preference | Judged, answers: list[Example], origin: tuple[int, ...], tally: Tally
    ) -> Iterator[tuple[Any, ...]]:
        if isinstance(record, Judged):
            for number, (answer, is_good) in enumerate(zip(answers, record.are_good, strict=True)):
                tally.labels["good" if is_good else "bad"] += 1
                yield self._joined([answer], [] if number else [origin], int(is_good))
        elif isinstance(record, Question) and record.label is not None:
            tally.labels[str(record.label)] += 1
            yield self._joined(answers, [origin], record.label)
        else:
            yield self._joined(answers, [origin], 0)  # of a preference pair, the chosen answer comes first

    def _passages(self, row: Row, record: Question | Preference | Judged, tally: Tally) -> list[Passage]:
        answers: Sequence[Pair | Chat]
        if isinstance(record, Question):
            answers = [self._pair(record.prompt, choice) for choice in record.choices]
        elif isinstance(record, Judged):
            answers = record.answers
        else:
            answers = record
        once = Tally()
        passages = [self._single.passages(row, answer, once) for answer in answers]
        if not all(passages):
            raise RowError("it has no answer of the assistant's after a prompt. Add it, or drop the row.", row.place)
        if any(len(of_answer) != 1 for of_answer in passages):
            raise RowError(_SEVERAL_TEXTS, row.place)
        screen("".join(passage.text for (passage,) in passages), row, tally)
        if isinstance(record, Question):  # its choices stay bare beside rows that are chats
            del once.counts["bare"]
        tally.add_once(once, row.place)
        return [passage for (passage,) in passages]

    def _pair(self, prompt: str, choice: str) -> Pair:
        """A choice goes on from its prompt after a space, which belongs to its first token."""
        if self._is_seq2seq or self._single.pairs_are_chats or prompt.endswith("\n") or choice[0].isspace():
            return Pair(prompt, choice)
        return Pair(prompt.removesuffix(" "), f" {choice}")

    def _fitted(self, pieces: list[Tokenized], is_question: bool, place: Place, tally: Tally) -> list[Example] | None:
        """Fits the answers into `max_length`. Returns None for a row that is dropped."""
        fitting = self._single.fitting
        longest = max(piece.length for piece in pieces)
        tally.lengths[longest] += 1
        if any(piece.splits_token for piece in pieces):
            tally.note("split_token", place)
        if not fitting.keeps(longest, place, tally):
            return None
        is_overlong = longest > fitting.max_length
        shortened = self._single.without_start(pieces) if is_overlong and is_question else pieces
        answers = list(filter(None, map(self._single.example, shortened)))
        if len(answers) < len(pieces):
            tally.note("no_room" if is_overlong else "no_answer", place)
            return None
        if is_overlong:
            tally.note("cut_prompt" if is_question else "truncated", place)
        if any(answer in answers[:number] for number, answer in enumerate(answers)):
            tally.note("same_answers", place)
        return answers

    def _joined(self, answers: list[Example], origins: list[tuple[int, ...]], label: int) -> tuple[Any, ...]:
        """Returns the columns of the example, with the answers' sequences end to end."""
        lengths, target_lengths, weights, inputs, masks_or_targets = zip(*answers, strict=True)
        sizes = (max(lengths), max(target_lengths), sum(weights))
        if self._is_seq2seq:
            return *sizes, inputs[0], list(chain.from_iterable(masks_or_targets)), origins, target_lengths, label
        return *sizes, list(chain.from_iterable(inputs)), b"".join(masks_or_targets), origins, lengths, label
