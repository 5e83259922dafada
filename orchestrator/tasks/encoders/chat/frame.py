"""What a chat template writes around an answer, and above all the tokens at which the model is to stop.

This is found from small sample chats, as a saved model needs its stop tokens where there is no data. It refuses
nothing: a template that fails on the samples is judged by the user's rows, and its turns are closed by the end token.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from orchestrator.data.chats import Message
from orchestrator.data.rows import RowError
from orchestrator.tasks.encoders.chat.rendering import Renderer
from orchestrator.tasks.encoders.chat.tools import stand_in

_MARK = "Qzmark7"
_SYSTEM = {"role": "system", "content": "Rules"}
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": _MARK}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "function", "arguments": {"key": _MARK}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
# For a template that writes only the arguments which it knows.
_CALLING_BY_NAME = _CALLING | {"tool_calls": [_CALL | {"function": {"name": _MARK, "arguments": {}}}]}
_RESULT = {"role": "tool", "content": "Result", "tool_call_id": _CALL["id"]}


class Frame(NamedTuple):
    opening: str
    """What `add_generation_prompt` adds."""
    unprompted_header: str
    """The opening of the assistant's turn, in templates that ignore `add_generation_prompt`."""
    after_answer: str
    after_call: str
    """These two close a turn that the template leaves open. Each ends in a stop token."""
    stops: list[str]
    """The stop token of an answer and, if it is another, that of a tool call."""
    is_closed_by_us: bool
    """Whether the template has no token of this tokenizer to stop at, so that the end token is added."""


class _Sample(NamedTuple):
    opening: str
    lead: str
    """All that stands between the prompt and the answer."""
    at_end: str
    """What follows the answer in the last turn."""
    between: str
    """What follows it where the chat goes on."""


def frame_of(renderer: Renderer, special: Collection[str], ends: Collection[str], end_token: str) -> Frame:
    """Finds the frame. `special` are the tokenizer's added tokens, and `ends` those that the model stops at."""
    answer = _sample(renderer, _ANSWER, _QUESTION) or _Sample("", "", "", "")
    call = _sample(renderer, _CALLING, _RESULT) or _sample(renderer, _CALLING_BY_NAME, _RESULT)
    header = "" if answer.opening else answer.lead.rstrip(" ")
    if stop := _closing_token(answer, special, ends):
        stops = [stop]
        in_call = _tokens_in(call.at_end, special) if call else []
        if call and in_call and not {stop, *ends} & set(in_call) and call.at_end.rstrip().endswith(in_call[-1]):
            stops.append(in_call[-1])
        return Frame(answer.opening, header, stop, stop, stops, is_closed_by_us=False)
    # No turn is closed, as in GLM: the model stops at the marker of whoever speaks next.
    marker = _next_marker(answer, special)
    after_answer = marker or end_token
    after_call = after_answer
    if call and marker:
        after_call = _next_marker(call, special) or after_answer
    stops = list(dict.fromkeys([after_answer.lstrip(), after_call.lstrip()]))
    return Frame(answer.opening, header, after_answer, after_call, stops, is_closed_by_us=not marker)


def _sample(renderer: Renderer, answer: Message, following: Message) -> _Sample | None:
    """Renders a small chat around `answer`, in the first form that the template takes."""
    tools = [stand_in(0)] if "tool_calls" in answer else None
    for given in ([_QUESTION], [_SYSTEM, _QUESTION]):
        for dialect in renderer.dialects([*given, answer]):
            messages = dialect.spelled([*given, answer, following])
            turn = len(given)
            with suppress(RowError):
                prompt = renderer.render(messages[:turn], tools, opening=True)
                bare = renderer.render(messages[:turn], tools)
                head, found, at_end = renderer.render(messages[: turn + 1], tools).rpartition(_MARK)
                if not found:
                    continue
                between = ""
                with suppress(RowError):
                    between = renderer.render(messages, tools).rpartition(_MARK)[2]
                opening = prompt[len(_shared_start(prompt, bare)) :]
                lead = head[len(prompt) :] if head.startswith(prompt) else ""
                return _Sample(opening, lead, at_end, between)
    return None


def _closing_token(answer: _Sample, special: Collection[str], ends: Collection[str]) -> str | None:
    """Prefers a token that closes every turn to one that closes only the last, and an end token to any other."""
    of_every_turn = _tokens_in(_shared_start(answer.at_end, answer.between), special)
    tokens = of_every_turn or _tokens_in(answer.at_end, special)
    if known := [token for token in tokens if token in ends]:
        return known[0]
    if not tokens:
        return None
    # Without an opening of its own, the template may write the next turn's header after every turn.
    return tokens[-1] if of_every_turn and answer.opening else tokens[0]


def _next_marker(sample: _Sample, special: Collection[str]) -> str | None:
    """Returns the special token that begins the next turn, with any spaces before it."""
    following = sample.between.removeprefix(sample.at_end)
    for token in _tokens_in(following, special)[:1]:
        spaces = following.partition(token)[0]
        if not spaces.strip():
            return spaces + token
    return None


def _tokens_in(text: str, special: Collection[str]) -> list[str]:
    return sorted((token for token in special if token in text), key=lambda token: (text.find(token), -len(token)))


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
