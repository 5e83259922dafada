"""The one check of chats: every piece of a row is in its example whole, once and in its role.

A piece is a message's text, its reasoning, a call's name, an argument, or a tool's result. The check has two steps.

1. The chat is rendered with a unique mark in the place of each piece. This *outline* shows, with no doubt about which
   words are whose, whether the template has one place for each piece, in the prompt or the answer and in order. All
   chats of one shape have the same outline, so it is made once.
2. The real text is walked along the outline. That finds what a template does to some texts only, such as cutting them.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from orchestrator.data.calls import TypedArguments
from orchestrator.data.chats import REASONING, Chat, Message, inline_reasoning
from orchestrator.data.rows import RowError, shown

Kind = Literal["system", "text", "reasoning", "result", "call", "argument"]

_MARK = re.compile(r"Qz(\d+)zQ")
_KINDS_OF_ROLES: dict[str, Kind] = {"system": "system", "tool": "result"}
_SWITCH = re.compile(r"/(no_?)?think")  # SmolLM3 and Nemotron take these out of a message and obey them
_SHORTEST_COUNTED = 8  # a shorter text may be in the template's own words by chance


class PieceError(RowError):
    def __init__(self, reason: str, kind: str = "", placed: int = 0) -> None:
        """`placed` counts the pieces that did get a place, which tells the nearest of several failed attempts."""
        super().__init__(reason)
        self.kind = kind
        self.placed = placed


class Piece(NamedTuple):
    kind: Kind
    message: int
    """The index of its message."""
    value: Any
    call: int = 0
    """For a name or an argument, this is the index of its call within the message."""


class Slots(NamedTuple):
    """The places of pieces in the outline of a prompt or an answer, in their order."""

    pieces: list[int]
    gaps: list[str]
    """The template's own text before each piece, and after the last."""

    @classmethod
    def of(cls, outline: str) -> "Slots":
        parts = _MARK.split(outline)
        return cls([int(number) for number in parts[1::2]], parts[::2])


def mark(number: int) -> str:
    """Returns a mark of letters and digits, so that no quoting or escaping changes it."""
    return f"Qz{number}zQ"


def without_marks(text: str) -> str:
    """Prepares an outline to be quoted in a message to the user."""
    return _MARK.sub("...", text)


class Pieces:
    """A chat taken apart."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.all: list[Piece] = []
        self._ids: dict[str, str] = {}
        self.marked = [self._marked(index, message) for index, message in enumerate(chat.messages)]
        """The messages with a mark in the place of each piece."""

    def _marked(self, index: int, message: Message) -> Message:
        marked = dict(message)
        text = message["content"]
        is_assistants = message["role"] == "assistant"
        opening = ""
        if REASONING in message:
            marked[REASONING] = self._added(Piece("reasoning", index, message[REASONING]))
        elif is_assistants and (inline := inline_reasoning(text)):
            reasoning = self._added(Piece("reasoning", index, inline.reasoning)) if inline.reasoning else ""
            opening = inline.opening + reasoning + inline.closing
            text = inline.text
        # Even an empty answer gets a mark, which shows where the turn ends.
        if text.strip() or (is_assistants and "tool_calls" not in message):
            text = self._added(Piece(_KINDS_OF_ROLES.get(message["role"], "text"), index, text))
        marked["content"] = opening + text
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            marked["tool_calls"] = [self._marked_call(index, number, call) for number, call in calls]
        if "tool_call_id" in message:
            marked["tool_call_id"] = self._id(message["tool_call_id"])
        return marked

    def _marked_call(self, index: int, number: int, call: dict[str, Any]) -> dict[str, Any]:
        def marked_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: marked_value(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return [marked_value(inner) for inner in value]
            if value is None or value == "":
                return value
            return self._added(Piece("argument", index, value, number))

        name = self._added(Piece("call", index, call["function"]["name"], number))
        marked = call | {"function": {"name": name, "arguments": marked_value(call["function"]["arguments"])}}
        if "id" in call:
            marked["id"] = self._id(call["id"])
        return marked

    def _added(self, piece: Piece) -> str:
        self.all.append(piece)
        return mark(len(self.all) - 1)

    def _id(self, given: Any) -> str:
        """Gives the same ids in all chats of one shape, with the nine characters that Mistral's templates ask for."""
        return self._ids.setdefault(str(given), f"call{len(self._ids):05d}")

    def require_placed(self, turn: int, prompt: Slots, answer: Slots, opening: str) -> None:
        """Makes the first check, of the message at index `turn`. The template begins an answer with `opening`."""
        in_prompt, in_answer = Counter(prompt.pieces), Counter(answer.pieces)
        placed = len(in_prompt.keys() | in_answer.keys())
        for number, piece in enumerate(self.all):
            if piece.message > turn:
                break
            right, wrong = (in_answer, in_prompt) if piece.message == turn else (in_prompt, in_answer)
            if wrong[number]:
                side = "the prompt" if piece.message == turn else f"the answer in message {turn + 1}"
                raise self._error("moves {} into " + side, piece, placed)
            if not right[number] and not self._may_be_dropped(piece, turn):
                raise self._error("leaves out {}", piece, placed)
            if right[number] > 1 and piece.kind != "call":  # a name may head the call and its result too
                raise self._error("writes {} more than once", piece, placed)
        self._require_order([*prompt.pieces, *answer.pieces], turn, placed)
        self._require_roles(prompt, answer, opening, placed)

    def _may_be_dropped(self, piece: Piece, turn: int) -> bool:
        """Many models are not shown their earlier reasoning, nor the remarks beside their earlier calls."""
        if piece.message == turn:
            return False
        is_beside_calls = piece.kind == "text" and "tool_calls" in self.chat.messages[piece.message]
        return piece.kind == "reasoning" or is_beside_calls

    def dropped_remarks(self, turn: int, prompt: Slots) -> list[int]:
        """Returns the earlier messages whose text beside their calls is not in the prompt."""
        written = set(prompt.pieces)
        texts = ((number, piece) for number, piece in enumerate(self.all) if piece.kind == "text")
        return [piece.message for number, piece in texts if piece.message < turn and number not in written]

    def _require_order(self, numbers: list[int], turn: int, placed: int) -> None:
        """System text may go anywhere in the prompt, and results that name their calls may be sorted by them."""
        latest = (-1, 0)
        for number in dict.fromkeys(numbers):
            piece = self.all[number]
            message = self.chat.messages[piece.message]
            if piece.kind == "system" or self._may_be_dropped(piece, turn):
                continue
            index = self._first_of_results(piece.message) if "tool_call_id" in message else piece.message
            position = (index, -1 if piece.kind == "reasoning" else piece.call)
            if piece.kind == "text" and index == latest[0]:  # before or after the calls
                position = max(position, latest)
            if position < latest:
                raise self._error("moves {} out of its order", piece, placed)
            latest = position

    def _first_of_results(self, index: int) -> int:
        """Returns the index of the first of the consecutive tool results that the message at `index` is among."""
        while index and self.chat.messages[index - 1]["role"] == "tool":
            index -= 1
        return index

    def _require_roles(self, prompt: Slots, answer: Slots, opening: str, placed: int) -> None:
        has_opening = any(character.isalpha() for character in opening)  # a bare sign may end other headers too
        headers: dict[str, list[tuple[str, Piece]]] = {"assistant": [], "user": []}
        for number, gap in zip(prompt.pieces, prompt.gaps, strict=False):
            piece = self.all[number]
            role = self.chat.messages[piece.message]["role"]
            if has_opening and role != "assistant" and gap.endswith(opening):
                raise self._error("writes {} as the assistant's", piece, placed)
            if piece.kind == "text":
                headers[role].append((gap, piece))
        of_users = {gap for gap, _ in headers["user"]}
        for gap, piece in headers["assistant"]:
            if has_opening and gap in of_users:
                raise self._error("writes {} as the user's", piece, placed)
        for number, gap in zip(answer.pieces[:-1], answer.gaps[1:], strict=False):
            if self.all[number].kind == "reasoning" and not gap.strip():
                raise self._error("does not part {} from the answer", self.all[number], placed)

    def require_whole(self, turn: int, slots: Slots, text: str) -> None:
        """Makes the second check, of the real text of a prompt or an answer."""
        position = 0
        gaps = []
        is_as_outlined = True
        typed_calls = self._typed_calls(slots, text)
        for number, gap in zip(slots.pieces, slots.gaps, strict=False):
            piece = self.all[number]
            start = position + len(gap)
            if isinstance(piece.value, str) and text.startswith(gap, position) and text.startswith(piece.value, start):
                gaps.append(gap)
                position = start + len(piece.value)
                continue
            is_as_outlined = False
            is_typed = piece.kind == "argument" and (piece.message, piece.call) in typed_calls
            if is_typed or self._may_be_dropped(piece, turn):
                continue
            searches = [(text.find(spelling, position), len(spelling)) for spelling in _spellings(piece)]
            found = [(start, length) for start, length in searches if start >= 0]
            if not found:
                raise self._error("cuts, changes or moves {}", piece)
            start, length = min(found)
            gaps.append(text[position:start])
            position = start + length
        if not is_as_outlined or text[position:] != slots.gaps[-1]:
            self._require_once(turn, slots, "\0".join([*gaps, text[position:]]))

    def _typed_calls(self, slots: Slots, text: str) -> set[tuple[int, int]]:
        """Returns the calls whose arguments are in the text as they were typed, with whatever escapes and digits."""
        typed = set()
        for piece in (self.all[number] for number in slots.pieces):
            if piece.kind == "call":
                arguments = self.chat.messages[piece.message]["tool_calls"][piece.call]["function"]["arguments"]
                if isinstance(arguments, TypedArguments) and arguments.text in text:
                    typed.add((piece.message, piece.call))
        return typed

    def _require_once(self, turn: int, slots: Slots, rest: str) -> None:
        """`rest` is the text without the pieces that were found in it."""
        pieces = [self.all[number] for number in slots.pieces]
        texts = [piece for piece in pieces if piece.kind in ("system", "text", "result", "reasoning")]
        for piece in texts:
            text = piece.value.strip()
            if len(text) < _SHORTEST_COUNTED or text not in rest or self._may_be_dropped(piece, turn):
                continue
            not_searched = [
                other.value for other in self.all if other.kind == "argument" or self._may_be_dropped(other, turn)
            ]
            others = [*slots.gaps, *strings_in([not_searched, self.chat.tools, self.chat.options])]
            if not any(text in other for other in others):
                raise self._error("writes {} more than once", piece)

    def _error(self, fault: str, piece: Piece, placed: int = 0) -> PieceError:
        message = f"message {piece.message + 1}"
        if piece.kind in ("call", "argument"):
            name = self.chat.messages[piece.message]["tool_calls"][piece.call]["function"]["name"]
            words = f"the call of {shown(name)} in {message}"
            if piece.kind == "argument":
                words = f"the argument {shown(piece.value)} of {words}"
        else:
            kinds = {"system": "system text", "text": "the text", "reasoning": "the reasoning", "result": "the result"}
            words = f"{kinds[piece.kind]} of {message} ({shown(piece.value)})"
        return PieceError(f"the chat template {fault.format(words)}.", piece.kind, placed)


def _spellings(piece: Piece) -> Iterator[str]:
    """Any text may lose the spaces at its ends. Only what tools send and get may be quoted."""
    value = piece.value
    if not isinstance(value, str):
        plain = float(value) if isinstance(value, float) else value
        yield from (json.dumps(plain), str(plain))
        return
    yield value.strip()
    if piece.kind in ("argument", "result"):
        yield from quoted_spellings(value)
        yield from quoted_spellings(value.strip())
    elif _SWITCH.search(value):
        yield _SWITCH.sub("", value).strip()


def quoted_spellings(text: str) -> Iterator[str]:
    """Yields the text as JSON and Python write it between quotation marks."""
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]
    yield text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r")


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from value
        yield from strings_in(list(value.values()))
    elif isinstance(value, Sequence):
        for inner in value:
            yield from strings_in(inner)
