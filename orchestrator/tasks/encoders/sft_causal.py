"""`sft` for decoder-only models."""

from collections.abc import Iterator

from orchestrator.data.rows import Place, RowError
from orchestrator.data.tally import Tally
from orchestrator.tasks.encoders.chat import Passage
from orchestrator.tasks.encoders.common import CAUSAL_SCHEMA
from orchestrator.tasks.encoders.sft import Example, SupervisedEncoder, Tokenized
from orchestrator.tasks.encoders.tokens import token_at, tokens_before

_CONTEXT_CHARACTERS = 32


class CausalEncoder(SupervisedEncoder):
    """Prompt and answer are tokenized as one text, and told apart by character offsets.

    Where that would give the prompt other tokens than it has at inference, the answer is tokenized after it instead.
    """

    schema = CAUSAL_SCHEMA

    def tokenized(self, passages: list[Passage], tally: Tally) -> Iterator[list[Tokenized]]:
        encodings = self._tokens.encode([passage.text for passage in passages], tally)
        for passage, encoding in zip(passages, encodings, strict=True):
            text, spans, is_chat = passage
            ids, trained, changes_prompt = encoding.ids, bytearray(len(encoding)), False
            for start, end in spans:
                first, begins_earlier = token_at(encoding, start)
                last = len(ids) if end == len(text) else tokens_before(encoding, end)
                trained[first:last] = b"\1" * (last - first)
                changes_prompt = changes_prompt or begins_earlier or self._regroups_spaces(text[:start], ids, first)
            if changes_prompt and self._keeps_prompts:
                yield [self._apart(text[:start], text[start:end], is_chat) for start, end in spans]
            else:
                yield [self._framed(ids, trained, is_chat, splits_token=False)]

    def _regroups_spaces(self, prompt: str, ids: list[int], first: int) -> bool:
        """GPT-2's kind of tokenizer groups a run of spaces or line breaks by what follows it."""
        if len(prompt) < 2 or not prompt[-2:].isspace():
            return False
        end = prompt[max(len(prompt.rstrip()) - _CONTEXT_CHARACTERS, 0) :]
        return self._tokens.encode([end])[0].ids[-1:] != ids[first - 1 : first]

    def _apart(self, prompt: str, answer: str, is_chat: bool) -> Tokenized:
        given, written = self._tokens.encode([prompt])[0].ids, self._tokens.continuation(answer)
        trained = bytearray(len(given)) + b"\1" * len(written)
        # In a chat the boundary is the template's, and nothing that the user could move.
        return self._framed(given + written, trained, is_chat, splits_token=not is_chat)

    def _framed(self, ids: list[int], trained: bytearray, is_chat: bool, splits_token: bool) -> Tokenized:
        if not is_chat:
            if not (ids and trained[-1] and ids[-1] == self._tokens.end):
                ids.append(self._tokens.end)
                trained.append(True)
            if prefix := self._tokens.missing_prefix(ids):
                ids[:0], trained[:0] = prefix, bytes(len(prefix))
        trained[:1] = b"\0"  # nothing comes before it to predict it from
        return Tokenized(len(ids), ids, trained, splits_token)

    def example(self, tokenized: Tokenized) -> Example | None:
        trained = tokenized.answer[: self._max_length].rstrip(b"\0")  # tokens after the last trained one teach nothing
        return (len(trained), 0, trained.count(True), tokenized.input_ids[: len(trained)], trained) if trained else None

    def without_start(self, answers: list[Tokenized]) -> list[Tokenized]:
        start = len(self._tokens.prefix)
        end = start + max(answer.length for answer in answers) - self._max_length
        if any(True in answer.answer[: end + 1] for answer in answers):
            return []
        return [
            Tokenized(length - (end - start), ids[:start] + ids[end:], trained[:start] + trained[end:])
            for length, ids, trained, _ in answers
        ]

    def prompt_ids(self, prompt: str, is_chat: bool, place: Place, tally: Tally) -> list[int]:
        ids = self._tokens.encode([prompt])[0].ids
        ids = (ids if is_chat else self._tokens.missing_prefix(ids) + ids) or [self._tokens.end]
        if (most := self._limits.positions) and len(ids) >= most:
            raise RowError(f"the prompt has {len(ids):,} tokens, and the model {most:,} positions. Shorten it.", place)
        return ids
