"""`sft` for encoder-decoder models."""

from collections.abc import Iterator

from orchestrator.data.rows import Place
from orchestrator.data.tally import Tally
from orchestrator.tasks.encoders.chat import Passage
from orchestrator.tasks.encoders.common import PAIRED_SCHEMA
from orchestrator.tasks.encoders.sft import Example, SupervisedEncoder, Tokenized


class PairedEncoder(SupervisedEncoder):
    """The prompt is the source and the answer the target. `max_length` holds for each side."""

    schema = PAIRED_SCHEMA

    def _separated(self, passages: list[Passage]) -> list[Passage]:
        return [Passage(text[:end], [(start, end)]) for text, spans, _ in passages for start, end in spans]

    def tokenized(self, passages: list[Passage], tally: Tally) -> Iterator[list[Tokenized]]:
        sources = self._tokens.encode([text[: spans[0][0]] for text, spans, _ in passages], tally)
        targets = self._tokens.encode([text[spans[0][0] :] for text, spans, _ in passages], tally)
        for source, target in zip(sources, targets, strict=True):
            source_ids = self._framed(source.ids, self._tokens.suffix) or [self._tokens.end]
            target_ids = self._framed(target.ids, [self._tokens.end])
            yield [Tokenized(max(len(source_ids), len(target_ids)), source_ids, target_ids)]

    def _framed(self, ids: list[int], suffix: list[int]) -> list[int]:
        return self._tokens.missing_prefix(ids) + ids + ([] if ids[len(ids) - len(suffix) :] == suffix else suffix)

    def example(self, tokenized: Tokenized) -> Example:
        source, target = tokenized.input_ids, tokenized.answer[: self._max_length]
        if len(source) > self._max_length:  # as the tokenizer would cut it, with its closing tokens kept
            source = source[: max(self._max_length - len(self._tokens.suffix), 0)] + self._tokens.suffix
        return len(source), len(target), len(target), source, target

    def without_start(self, answers: list[Tokenized]) -> list[Tokenized]:
        source, start = answers[0].input_ids, len(self._tokens.prefix)
        source = source[:start] + source[start + max(0, len(source) - self._max_length) :]
        return [answer._replace(input_ids=source) for answer in answers]

    def prompt_ids(self, prompt: str, is_chat: bool, place: Place, tally: Tally) -> list[int]:
        ((tokenized,),) = self.tokenized([Passage(prompt, [(len(prompt), len(prompt))])], tally)
        if self.fitting.keeps(tokenized.length, place, tally) and tokenized.length > self._max_length:
            tally.note("truncated", place)
        return self.example(tokenized)[3]
