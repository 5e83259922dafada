"""Finds the assistant's turns in the text that any chat template makes of a chat.

A turn is what the template adds to the prompt that the model would get at inference, up to a stop token. So templates
need no markers, and one that rewrites earlier turns gives several texts instead of a wrong mask. Each turn goes
through the check of `pieces.py`.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from orchestrator.data.cache import key_of
from orchestrator.data.chats import Chat, Message, is_piece, other_keys
from orchestrator.data.rows import RowError, shown
from orchestrator.tasks.encoders.chat.frame import Frame, frame_of
from orchestrator.tasks.encoders.chat.pieces import PieceError, Pieces, Slots, without_marks
from orchestrator.tasks.encoders.chat.reasoning import answer_after, closes_reasoning, opens_reasoning, with_reasoning
from orchestrator.tasks.encoders.chat.rendering import OTHER_TEMPLATE, Dialect, Renderer, reasoning_of
from orchestrator.tasks.encoders.chat.templates import RESERVED_VARIABLES
from orchestrator.tasks.encoders.chat.tools import has_details, require_tools_placed, require_tools_whole, stand_ins

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANCHOR = "Qzanchor7"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_TURNS_BETWEEN_LENGTH_CHECKS = 16
_TURNS_IN_A_SLICE = 16
_MOST_OUTLINES = 1024

Ending = Literal["closed", "at the stop", "as written"]
"""Where an answer ends. `closed`: at its stop token, which is added if the template writes none. `at the stop`: the
same without adding one, as in runs of format 1. `as written`: with all that the template writes, for a reward model."""


class Passage(NamedTuple):
    """A text that ends with the last of its trained spans of characters."""

    text: str
    spans: list[tuple[int, int]]
    is_chat: bool = True
    """A chat has its start and end tokens written out."""


class Rendered(NamedTuple):
    passages: list[Passage]
    remarks: set[str]
    """What the user should hear of, as the kinds of `notices.py`."""
    unread: set[str]
    """The keys of messages, and the options, that the template makes no use of."""


class _Outline(NamedTuple):
    """How a turn of a chat of some shape is rendered, and where its pieces then are."""

    dialect: Dialect
    prompt: Slots
    answer: Slots
    trailer: str
    """What the template writes after the stop token."""
    closing: str
    """What is added to a turn that it leaves without one."""


class ChatFormat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", ends: Collection[int] = (), ending: Ending = "closed"):
        """`ends` are the ids at which the model already stops."""
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer)
        self._ends = [tokenizer.eos_token, *filter(None, tokenizer.convert_ids_to_tokens(list(ends)))]
        self._ending = ending
        self._outlines: dict[tuple[Any, ...], _Outline] = {}
        self.identity = key_of(tokenizer.chat_template, tokenizer.special_tokens_map, self._ends, ending)

    @cached_property
    def frame(self) -> Frame:
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        special = {token for token in (*added, self._tokenizer.eos_token) if token and token.strip()}
        return frame_of(self._renderer, special, self._ends, self._tokenizer.eos_token)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that trained answers and calls end in, besides those at which the model already stops."""
        return [self._tokenizer.convert_tokens_to_ids(token) for token in self.frame.stops if token]

    def rendered(self, chat: Chat, is_overlong: Callable[[str], bool]) -> Rendered:
        """Returns the texts to train on.

        It stops at a turn whose prompt `is_overlong`, as each turn costs a rendering of all before it.
        """
        self._require_options(chat.options or {})
        pieces = Pieces(chat)
        passages: list[Passage] = []
        remarks: set[str] = set()
        shapes = [repr(message) for message in pieces.marked]
        for count, turn in enumerate(filter(None, chat.trained), start=1):  # turn 0 has no prompt
            try:
                prompt, answer = self._turn(pieces, turn, self._known_outline(pieces, turn, shapes))
                if chat.tools and count == 1:
                    require_tools_whole(chat.tools, prompt)
            except RowError as error:
                raise RowError(f"{error.reason} {self._remedy(error, chat, turn)}".strip()) from None
            if chat.tools and count == 1 and not has_details(chat.tools, prompt):
                remarks.add("tool_details")
            if opens_reasoning(prompt) and answer.lstrip().startswith("</think>"):
                remarks.add("no_reasoning")
            text = prompt + answer
            start = len(prompt)
            if answer.startswith(self.frame.unprompted_header):
                start += len(self.frame.unprompted_header)
            continues_the_last = bool(passages) and text.startswith(passages[-1].text, 0, start)
            earlier_spans = passages.pop().spans if continues_the_last else []
            passages.append(Passage(text, [*earlier_spans, (start, len(text))]))
            if count % _TURNS_BETWEEN_LENGTH_CHECKS == 0 and is_overlong(text[:start]):
                break
            is_long = count == 2 * _TURNS_IN_A_SLICE and len(chat.trained) > 3 * _TURNS_IN_A_SLICE
            if is_long and len(passages) == 1 and (whole := self._in_slices(pieces, shapes, remarks)):
                passages = [whole]
                break
        if passages and any(stop in message["content"] for message in chat.messages for stop in self.frame.stops):
            remarks.add("typed_stop")
        return Rendered(passages, remarks, self._unread(chat, passages))

    def _in_slices(self, pieces: Pieces, shapes: list[str], remarks: set[str]) -> Passage | None:
        """Renders a long chat in linear time. Returns None if the template rewrites earlier turns.

        Each slice of turns is rendered as if it came right after the chat's first answer. Together they must give
        the very text that the last turn has with all before it.
        """
        chat = pieces.chat
        answers = [turn for turn in chat.trained if turn and "tool_calls" not in chat.messages[turn]]
        ends = sorted({turn + 1 for turn in (*answers[::_TURNS_IN_A_SLICE], chat.trained[-1])})
        head = ends[0]
        learned = set(chat.trained)
        texts: list[str] = []
        spans: list[tuple[int, int]] = []
        length = 0
        with suppress(RowError):
            for start, end in pairwise([0, *ends]):
                indices = [*range(min(start, head)), *range(start, end)]
                trained = [position for position, index in enumerate(indices) if index in learned]
                if len(trained) > 3 * _TURNS_IN_A_SLICE:  # calls without an answer, at which a slice could end
                    return None
                chat_slice = chat._replace(messages=[chat.messages[index] for index in indices], trained=trained)
                passages, slice_remarks, _ = self.rendered(chat_slice, is_overlong=lambda _: False)
                known = texts[0] if texts else ""
                if len(passages) != 1 or not passages[0].text.startswith(known):
                    return None
                shift = length - len(known)
                spans += [(first + shift, last + shift) for first, last in passages[0].spans if last > len(known)]
                texts.append(passages[0].text[len(known) :])
                length += len(texts[-1])
                remarks |= slice_remarks
            last_turn = self._turn(pieces, chat.trained[-1], self._known_outline(pieces, chat.trained[-1], shapes))
            if "".join(texts) == "".join(last_turn):
                return Passage("".join(texts), spans)
        return None

    def _unread(self, chat: Chat, passages: list[Passage]) -> set[str]:
        """Returns the options, and the keys of messages, that the template makes no use of."""
        unread = {name for name in chat.options or () if not self._renderer.reads(name)}
        for number, message in enumerate(chat.messages, start=1):
            for key in other_keys(message):
                if is_piece(message, key) and not self._renderer.reads(key):
                    raise RowError(
                        f"message {number} has {shown(key)}, which the chat template does not read. Put reasoning into "
                        "reasoning_content, calls into tool_calls and tools into the column tools, or remove the key."
                    )
                value = message[key]
                is_written = not isinstance(value, str) or any(value in passage.text for passage in passages)
                if not (is_written and self._renderer.reads(key)):
                    unread.add(key)
        return unread

    def _require_options(self, options: dict[str, Any]) -> None:
        """A switch that the template lacks is only named, but text in an option is a piece of the row."""
        for name, value in options.items():
            if name in RESERVED_VARIABLES:
                raise RowError(f"chat_template_kwargs has {shown(name)}, which is no option of a template. Remove it.")
            if not isinstance(value, bool) and value and not self._renderer.reads(name):
                raise RowError(
                    f"chat_template_kwargs has {shown(name)}, which the chat template does not read. Remove it, or "
                    "set data.chat_template to a template that does."
                )

    def _turn(self, pieces: Pieces, turn: int, outline: _Outline) -> tuple[str, str]:
        """Returns the prompt of a turn, and what the model is to write after it."""
        chat = pieces.chat
        prompt, answer = self._split(chat.messages[: turn + 1], chat.tools, chat.options, outline.dialect)
        answer = answer.removesuffix(outline.trailer)
        pieces.require_whole(turn, outline.prompt, prompt)
        pieces.require_whole(turn, outline.answer, answer)
        if self._ending == "as written":
            return prompt, answer + outline.trailer
        if self._ending == "at the stop":
            return prompt, answer
        answer += outline.closing
        if not answer.endswith((*self.frame.stops, *self._ends)):  # as where a template passes over an empty turn
            answer += self.frame.after_answer
        return prompt, answer

    def _known_outline(self, pieces: Pieces, turn: int, shapes: list[str]) -> _Outline:
        chat = pieces.chat
        key = (tuple(shapes[: turn + 1]), min(len(chat.tools or ()), 2), repr(chat.options))
        if outline := self._outlines.get(key):
            return outline
        outline = self._outline(pieces, turn)
        for earlier in pieces.dropped_remarks(turn, outline.prompt):  # the template must at least be able to write them
            self._known_outline(pieces, earlier, shapes)
        if len(self._outlines) >= _MOST_OUTLINES:
            self._outlines.clear()
        self._outlines[key] = outline
        return outline

    def _outline(self, pieces: Pieces, turn: int) -> _Outline:
        """Outlines the turn in the first dialect in which the template has a place for every piece."""
        errors = []
        for dialect in self._renderer.dialects(pieces.marked[: turn + 1]):
            try:
                return self._outline_in(dialect, pieces, turn)
            except RowError as error:
                errors.append(error)
        raise max(errors, key=lambda error: error.placed if isinstance(error, PieceError) else -1)

    def _outline_in(self, dialect: Dialect, pieces: Pieces, turn: int) -> _Outline:
        chat = pieces.chat
        messages = pieces.marked[: turn + 1]
        prompt, answer = self._split(messages, stand_ins(chat.tools), chat.options, dialect)
        given, written = Slots.of(prompt), Slots.of(answer)
        pieces.require_placed(turn, given, written, self.frame.opening)
        placed = len({*given.pieces, *written.pieces})
        require_tools_placed(chat.tools, prompt, placed)
        if answer.count("</think>") > 1:
            raise PieceError(
                f"the chat template gives message {turn + 1} two blocks of reasoning.", "reasoning", placed
            )
        _refuse_misread(dialect, messages, prompt + answer)
        tail = written.gaps[-1]
        stops = [(tail.index(stop), stop) for stop in (*self.frame.stops, *self._ends) if stop and stop in tail]
        if not stops:
            closing = self.frame.after_call if "tool_calls" in messages[-1] else self.frame.after_answer
            return _Outline(dialect, given, written, trailer="", closing=closing)
        start, stop = min(stops)
        end = start + len(stop)
        written.gaps[-1] = tail[:end]
        return _Outline(dialect, given, written, trailer=tail[end:], closing="")

    def _split(self, messages: list[Message], tools: Any, options: Any, dialect: Dialect) -> tuple[str, str]:
        """Returns the prompt of the last message, and all that the template writes for that message."""
        reasoning = reasoning_of(messages[-1])
        is_put_back = dialect.reasoning == "around the template"
        may_close = self._renderer.knows_think_tags or is_put_back

        def prompt_and_whole(given: list[Message]) -> tuple[str, str]:
            spelled = dialect.spelled(given)
            prompt = self._renderer.render(spelled[:-1], tools, options, opening=True)
            return prompt, self._renderer.render(spelled, tools, options)

        prompt, whole = prompt_and_whole(messages)
        if reasoning and closes_reasoning(prompt):
            raise PieceError(
                f"message {len(messages)} has reasoning, but the chat template's prompt tells the model not to reason.",
                "reasoning",
                placed=len(messages),
            )
        answer = answer_after(prompt, whole, may_close)
        if answer is None:  # Gemma 4 closes a turn in the prompt that it goes on with in the whole
            unclosed = prompt.rstrip().removesuffix(self.frame.stops[0])
            if unclosed != prompt.rstrip() and whole.startswith(unclosed):
                answer = whole[len(unclosed) :]
        if answer is None:  # earlier text differs, such as a system message that moves to the last turn
            *earlier, previous, last = messages
            texts = prompt_and_whole([*earlier, previous | {"content": previous["content"] + _ANCHOR}, last])
            if all(_ANCHOR in text for text in texts):
                prompt_end, whole_end = (text.rpartition(_ANCHOR)[2] for text in texts)
                answer = answer_after(prompt_end, whole_end, may_close)
        if answer is None:
            raise PieceError(
                f"the chat template prompts for message {len(messages)} with {without_marks(prompt)[-40:]!r} but does "
                "not write it after that, so the model would be trained on another text than it is asked to continue."
            )
        if is_put_back and (self._renderer.knows_think_tags or opens_reasoning(prompt)):
            answer = with_reasoning(reasoning, prompt, answer)
        return prompt, answer

    def _remedy(self, error: RowError, chat: Chat, turn: int) -> str:
        """Names a switch of the template's only after trying it."""
        kind = error.kind if isinstance(error, PieceError) else ""
        if kind not in ("reasoning", "no reasoning"):
            return OTHER_TEMPLATE
        is_on = kind == "reasoning"
        for switch in filter(self._renderer.reads, _THINKING_SWITCHES):
            pieces = Pieces(chat._replace(options={**(chat.options or {}), switch: is_on}))
            with suppress(RowError):
                self._turn(pieces, turn, self._outline(pieces, turn))
                setting = f"{{{switch}: {str(is_on).lower()}}}"
                return f"Set data.chat_template_kwargs to {setting}, or give that in a column chat_template_kwargs."
        if is_on:
            return "Remove the reasoning, or set data.chat_template to chatml or plain, which have a place for it."
        return ""


def _refuse_misread(dialect: Dialect, messages: list[Message], outline: str) -> None:
    """A template that expects text and gets an object prints it as Python does, with every mark in it."""
    if dialect.content_in_parts and ("[{'type': 'text'" in outline or '[{"type": "text"' in outline):
        raise PieceError("the chat template cannot read a message's content in parts.")
    if dialect.arguments_as_text:
        return
    for message in messages:
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            if isinstance(arguments, dict) and arguments and repr(arguments) in outline:
                raise PieceError("the chat template writes a call's arguments as Python does, not as JSON.")
