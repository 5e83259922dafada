"""Reading the tool calls in an answer, and scoring them against those that were expected.

Each chat template has its own notation. It is learned by having the template write calls of a stand-in function.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from orchestrator.data.chats import read_chat
from orchestrator.data.rows import RowError
from orchestrator.spec.events import Sample
from orchestrator.spec.scores import CALL_SCORES
from orchestrator.tasks.companions import answer_text
from orchestrator.tasks.encoders.chat import ChatFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NAME = "qzname"
_ARGUMENTS = {"qzfirst": 7117, "qzsecond": 8228}
_ID = "qzcallid"
_SCHEMA = {"type": "object", "properties": {key: {"type": "integer", "description": "Any."} for key in _ARGUMENTS}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "Any.", "parameters": _SCHEMA}}
_ANY_NAME = r"[\w.-]+"


class Call(NamedTuple):
    name: str
    arguments: str
    """In a form that does not depend on their order or, in JSON, on spaces."""


@dataclass(frozen=True)
class CallNotation:
    """Patterns for what stands around a call: opening, name, before_arguments, the arguments, and then closing or
    between and the next name."""

    opening: str
    before_arguments: str
    between: str | None
    closing: str
    separator: str | None
    """What parts one argument from the next. It is None where the arguments are a JSON object."""

    def calls_in(self, text: str) -> list[Call]:
        """Returns none if any is malformed."""
        opened = re.search(self.opening.removeprefix(r"\s*"), text)
        calls: list[Call] = []
        rest = text[opened.end() :] if opened else None
        while rest is not None:
            read = self._first_call(rest)
            if read is None:
                return []
            call, rest = read
            calls.append(call)
        return calls

    def _first_call(self, text: str) -> tuple[Call, str | None] | None:
        """Reads from a call's name on. It also returns the text from the next call's name on, if there is one."""
        head = re.match(f"({_ANY_NAME}){self.before_arguments}", text)
        if not head:
            return None
        name, rest = head[1], text[head.end() :]
        to_next = f"{self.between}(?=({_ANY_NAME}){self.before_arguments})" if self.between else "(?!)"
        if self.separator is not None:
            ends = [re.search(to_next, rest), *reversed(list(re.finditer(self.closing, rest)))]
            end = next(filter(None, ends), None)
            if end is None:
                return None
            pieces = re.split(self.separator, rest[: end.start()])
            return Call(name, repr(sorted(it.strip() for it in pieces))), rest[end.end() :] if ends[0] else None
        try:
            arguments, length = _DECODER.raw_decode(rest)
        except (ValueError, RecursionError):
            return None
        following = re.match(to_next, rest[length:])
        if not isinstance(arguments, dict) or not (following or re.match(self.closing, rest[length:])):
            return None
        return Call(name, json.dumps(arguments, sort_keys=True)), following and rest[length + following.end() :]


def _whole_if_whole(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_DECODER = json.JSONDecoder(parse_float=_whole_if_whole)


def call_scores(notation: CallNotation | None, samples: Sequence[Sample]) -> dict[str, float]:
    """Scores the samples that expect calls. The order of an answer's calls does not count."""
    verdicts = []
    for sample in samples:
        if notation and (expected := sorted(notation.calls_in(sample.expected))):
            made = sorted(notation.calls_in(sample.answer))
            verdicts.append((bool(made), [it.name for it in made] == [it.name for it in expected], made == expected))
    return dict(zip(CALL_SCORES, np.mean(verdicts, axis=0).tolist(), strict=True)) if verdicts else {}


def notation_of(tokenizer: "PreTrainedTokenizerBase", stops: Collection[int]) -> CallNotation | None:
    """Returns None without a chat template that writes calls."""
    if not tokenizer.chat_template:
        return None
    chat_format = ChatFormat(tokenizer, stops)

    def written(*arguments: dict[str, int], content: str = "") -> list[str]:
        """Returns the text around and between the calls' names, or nothing if the template refuses such an answer."""
        calls = [
            {"id": f"{_ID}{number}", "type": "function", "function": {"name": _NAME, "arguments": given}}
            for number, given in enumerate(arguments)
        ]
        turns: list[Any] = [{"role": "user", "content": "Go."}]
        turns.append({"role": "assistant", "content": content, "tool_calls": calls})
        for tools in ([_TOOL], None):
            with suppress(RowError):
                (passage,) = chat_format.rendered(read_chat(turns, "", tools=tools), lambda _: False).passages
                tokens = tokenizer.encode(passage.text[passage.spans[-1][0] :], add_special_tokens=False)
                lead, *parts = answer_text(tokenizer, tokens, stops).split(_NAME)
                if times := len(parts) // len(calls):  # some templates name the function twice
                    return [lead, *(_NAME.join(parts[start : start + times]) for start in range(0, len(parts), times))]
        return []

    one, two = written(_ARGUMENTS), written(_ARGUMENTS, _ARGUMENTS)
    if not one:
        return None
    opening = _common_end(one[0], (written(_ARGUMENTS, content="Qztext") or one)[0])
    if not opening.strip():
        return None
    if as_json := re.search(r"\{\s*\"qzfirst\":\s*7117,\s*\"qzsecond\":\s*8228\s*\}", one[1]):
        between = _pattern(two[1][as_json.end() :]) if two else None
        before, closing = one[1][: as_json.start()], one[1][as_json.end() :]
        return CallNotation(_pattern(opening), _pattern(before), between, _pattern(closing), None)
    marked_up = re.fullmatch(r"(.*)qzfirst.*7117(.*)qzsecond.*8228(.*)", one[1], re.DOTALL)
    if not marked_up:
        return None
    # What a call without arguments has too belongs to the call, and the rest to its first and its last argument.
    before, separator, after = marked_up.groups()
    bare, bare_two = (written({}) or one)[1], (written({}, {}) or two)[1:2]
    before, closing = _common_start(before, bare), _common_end(after, bare)
    between = _pattern(_common_end(two[1], bare_two[0])) if two else None
    of_arguments = (marked_up[1].removeprefix(before), separator, after.removesuffix(closing))
    separators = "|".join(_pattern(text) for text in sorted(of_arguments, key=len, reverse=True) if text.strip())
    return CallNotation(_pattern(opening), _pattern(before), between, _pattern(closing), separators or "\n")


def _pattern(text: str) -> str:
    """Matches the text with any spaces, with any id or number of a call, and with the name that came before it."""
    words = re.findall(rf"{_ID}\d|\d+|\w+|\S", text)
    pieces = [_ANY_NAME if word.startswith(_ID) or word.isdecimal() else re.escape(word) for word in words]
    pieces = [r"\1" if piece == _NAME else piece for piece in pieces]
    return r"\s*".join(["", *pieces, ""]) if pieces else r"\s*"


def _common_start(first: str, second: str) -> str:
    """Ends at a whole token of markup, so that the `<` of two different tags is not common to them."""
    return "".join(os.path.commonprefix([_tags(first), _tags(second)]))  # noqa: RUF071 (these are not paths)


def _common_end(first: str, second: str) -> str:
    return "".join(os.path.commonprefix([_tags(first)[::-1], _tags(second)[::-1]])[::-1])  # noqa: RUF071


def _tags(text: str) -> list[str]:
    return re.findall(r"<[^<>]*>|.", text, re.DOTALL)
