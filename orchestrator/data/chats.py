"""Chats as tools and APIs spell them, brought into the form that chat templates read."""

import re
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from orchestrator.data.calls import calls_in_text, read_call, read_tools, without_padding
from orchestrator.data.columns import as_list, as_text, is_missing, parsed, truth_of
from orchestrator.data.parts import as_messages, text_of
from orchestrator.data.rows import RowError, shown

Message = dict[str, Any]

REASONING = "reasoning_content"

_CALLERS = ("function_call", "tool_call", "tool_calls")
_RESULTS = ("tool", "function", "observation", "ipython", "environment", "tool_response", "tool_result")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys((*_RESULTS, "function_response"), "tool"),
}
_REASONING_KEYS = (REASONING, "thinking", "reasoning", "thought")
_FLAGS_OF_LEARNING = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"),
    *("train", "training", "trainable", "learn"),
)
_FLAGS_OF_SKIPPING = ("masked",)
_LOOKS_LIKE_FLAG = re.compile(
    r"(^|_)(loss|train\w*|learn\w*|mask\w*|weights?|skip\w*|ignore\w*|supervise\w*|exclude\w*|is_target)(_|$)"
)
_CALL_KEYS = ("tool_calls", "tool_call", "function_call")
_RESPELT_KEYS = {"role", "from", "content", "value", "refusal", *_CALL_KEYS, *_REASONING_KEYS}
_KNOWN_KEYS = {*_RESPELT_KEYS, *_FLAGS_OF_LEARNING, *_FLAGS_OF_SKIPPING, "tool_call_id", "parts", "label"}
_OTHER_REASONING_KEYS = (
    *("reasoning_details", "reasoning_text", "thinking_blocks", "thinking_content"),
    *("think", "thoughts", "chain_of_thought", "cot"),
)
_OTHER_TOOL_KEYS = ("function_calls", "calls", "tool_use", "tool_uses", "tool_invocations", "tools", "functions")
_KEYS_WITHOUT_MEANING = {"role", "content", REASONING, "tool_calls", "tool_call_id", "id", "type", "status"}
_INLINE = re.compile(r"(\s*<think>\s*|(?=.*?\n</think>))(.*?)</think>(\s*)(.*)", re.DOTALL)


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The positions of the messages that are learned."""
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None
    """The row's `chat_template_kwargs`."""
    remarks: frozenset[str] = frozenset()
    """What the user should hear of, as the kinds of `notices.py`."""


class InlineReasoning(NamedTuple):
    """An answer that begins with its reasoning in `<think>` tags. Joined, these are the answer as typed."""

    opening: str
    reasoning: str
    closing: str
    text: str


def inline_reasoning(content: str) -> InlineReasoning | None:
    """Splits off an answer's reasoning. One that was sampled after a prompt ending in `<think>` has no opening tag."""
    if "</think>" not in content:
        return None
    match = _INLINE.match(content)
    if not match or "<think>" in match[2]:
        return None
    reasoning = match[2].rstrip()
    return InlineReasoning(match[1], reasoning, f"{match[2][len(reasoning) :]}</think>{match[3]}", match[4])


def other_keys(message: Message) -> list[str]:
    """Returns the keys of a message that only a template can give a meaning to."""
    keys = [key for key, value in message.items() if key not in _KEYS_WITHOUT_MEANING and value not in ("", [], {})]
    if message["role"] == "tool":
        return [key for key in keys if key != "name"]
    return keys


def is_piece(message: Message, key: str) -> bool:
    """Tells whether one of the `other_keys` holds reasoning, calls or tools, which must not be lost."""
    name = _snake_case(key)
    if not isinstance(message[key], str | list | dict):
        return False
    # Gateways give the reasoning both as text and in the form of the model's vendor.
    return name in _OTHER_TOOL_KEYS or (name in _OTHER_REASONING_KEYS and REASONING not in message)


def read_chat(
    turns: Any, column: str, *, tools: Any = None, system: str = "", given_turns: int = 0, options: Any = None
) -> Chat:
    """Reads a chat. The first `given_turns` are its prompt, in which even the assistant's are not trained on."""
    turns = listed_turns(turns, column)
    messages: list[Message] = []
    learned: list[bool] = []
    remarks = set()
    for number, turn in enumerate(turns, start=1):
        try:
            turn = with_usual_keys(turn)
            for part in as_messages(turn):
                message = _message(part)
                flag = _flag(part)
                if flag is not False and message["role"] == "assistant":
                    _refuse_inner_flags(turn)
                is_learned = message["role"] == "assistant" and number > given_turns and flag is not False
                if flag and message["role"] != "assistant" and "weight" not in part:  # many sets weight every turn 1
                    remarks.add("learned_prompt")
                # A call belongs to the turn before it, unless that is the prompt's or its own flag says otherwise.
                may_differ = flag is not None or number == given_turns + 1
                if messages and _continues(messages[-1], part) and not (may_differ and is_learned != learned[-1]):
                    messages[-1] = _joined(messages[-1], message)
                    continue
                messages.append(message)
                learned.append(is_learned)
        except RowError as error:
            raise RowError(f"message {number} of {shown(column)}: {error.reason}") from None
    if system and messages and messages[0] != {"role": "system", "content": system}:
        messages.insert(0, {"role": "system", "content": system})
        learned.insert(0, False)
    offered, is_padded = read_tools(tools)
    is_padded = is_padded or any(_has_null_keys(turn) for turn in turns)
    for message in messages:
        for call in message.get("tool_calls", ()):
            if not without_padding(call["function"], offered, is_padded):
                remarks.add("null_arguments")
    trained = [index for index, is_learned in enumerate(learned) if is_learned]
    return Chat(_with_results_in_order(messages), trained, offered, _options(options), frozenset(remarks))


def listed_turns(value: Any, column: str) -> list[Any]:
    turns = parsed(value, f"the column {shown(column)}")
    if not isinstance(turns, list):
        raise RowError(f"the column {shown(column)} holds {shown(turns)}, not a list of messages.")
    return turns


def with_usual_keys(turn: Any) -> Any:
    """Respells `Role` as `role`, and `toolCalls` as `tool_calls`. Unknown keys keep their spelling."""
    if not isinstance(turn, dict) or turn.keys() <= _KNOWN_KEYS:
        return turn
    respelt: Message = {}
    for key, value in turn.items():
        name = _snake_case(key) if _snake_case(key) in _KNOWN_KEYS else key
        if respelt.get(name) is None:
            respelt[name] = value
        elif value not in (None, respelt[name]):
            raise RowError(f"it has the key {shown(name)} in two spellings. Keep one.")
    return respelt


@lru_cache(maxsize=256)
def _snake_case(key: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()


def _speaker(turn: Message) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _message(turn: Message) -> Message:
    speaker = _speaker(turn)
    if speaker not in _ROLES:
        raise RowError(f"{shown(speaker)} is not a role. Use system, user, assistant or tool.")
    content = _one_of(turn, ("content", "value", "refusal"), "text")
    reasoning = _one_of(turn, _REASONING_KEYS, "reasoning")
    calls = _one_of(turn, _CALL_KEYS, "calls")
    if turn.get("channel") == "analysis" and _ROLES[speaker] == "assistant" and not reasoning:  # OpenAI's harmony
        content, reasoning = "", content
    if speaker in _CALLERS and not calls:
        content, calls = calls_in_text(content)
    if content is None and not calls and not reasoning:
        raise RowError("it has no content. Fill it in, or remove the message.")
    message: Message = {"role": _ROLES[speaker], "content": ""}
    if content is not None:
        message["content"] = as_text(content, "content")
    if calls:
        calls = parsed(calls, "the tool call")
    if message["role"] != "assistant" and (calls or reasoning):
        what = "tool calls" if calls else "reasoning"
        raise RowError(f"it has {what}, but its role is {message['role']}. Move that into the assistant's message.")
    if calls:
        message["tool_calls"] = [read_call(call) for call in as_list(calls)]
    if reasoning:
        _add_reasoning(message, reasoning)
    others = {key: value for key, value in turn.items() if key not in _RESPELT_KEYS and value is not None}
    if others.get("channel") in ("analysis", "final"):
        del others["channel"]
    return message | {key: value for key, value in others.items() if not _is_flag(key, value)}


def _add_reasoning(message: Message, reasoning: Any) -> None:
    if isinstance(reasoning, bool | dict):
        raise RowError(f"its reasoning is {shown(reasoning)}, not text. Give the text, or remove the key.")
    text = text_of(reasoning, "reasoning")
    if not text.strip():
        return
    inline = inline_reasoning(message["content"])
    if inline and inline.reasoning.strip() in ("", text.strip()):  # some exports have it in both places
        message["content"] = inline.text
    elif inline and inline.opening:
        raise RowError("it has reasoning both in a key of its own and in <think> tags. Keep one.")
    message[REASONING] = text


def _one_of(turn: Message, keys: tuple[str, ...], what: str) -> Any:
    """Returns the value of whichever of these spellings the message uses."""
    given = [key for key in keys if not is_missing(turn.get(key))]
    filled = [key for key in given if turn[key] not in ("", [], {})]
    for key in filled[1:]:
        if turn[key] != turn[filled[0]]:
            raise RowError(f"it has {what} in both {shown(filled[0])} and {shown(key)}. Keep one.")
    if not given:
        return None
    return turn[(filled or given)[0]]


def _flag(turn: Message) -> bool | None:
    """Tells whether the message is to be trained on, or returns None if it does not say."""
    flags = set()
    for key, value in turn.items():
        if key in _RESPELT_KEYS or is_missing(value):
            continue
        if _is_flag(key, value):
            truth = truth_of(value)
            if truth is None:
                raise RowError(f"{key} is {shown(value)}. Use weight: 1 to learn a message and 0 to pass over it.")
            flags.add(truth != (key in _FLAGS_OF_SKIPPING))
        elif _may_be_flag(key, value):
            raise RowError(
                f"it has the key {shown(key)}, which seems to say what is learned, and is not read. Use weight: 1 to "
                "learn a whole message and 0 to pass over it, or rename the key."
            )
    if len(flags) > 1:
        raise RowError("one of its keys says that it is learned, and another that it is not. Keep one.")
    return next(iter(flags), None)


def _is_flag(key: str, value: Any) -> bool:
    """Tells whether a key is a loss flag. A label may also be a class of the message, which is none."""
    if key == "label":
        return str(value).lower() in ("true", "false")
    return key in _FLAGS_OF_LEARNING or key in _FLAGS_OF_SKIPPING


def _refuse_inner_flags(turn: Message) -> None:
    """Refuses a trained turn that says otherwise in one of its parts, or in an object such as its metadata."""
    for key, value in turn.items():
        if not isinstance(value, list | dict) or key in _CALL_KEYS:
            continue
        for inner in as_list(value):
            if not isinstance(inner, dict):
                continue
            if key in _RESPELT_KEYS and inner.get("type") != "text":  # an answer may be any JSON
                continue
            for flag in _FLAGS_OF_LEARNING:
                if truth_of(inner.get(flag)) is False:
                    raise RowError(
                        f"it has {flag}: {shown(inner[flag])} inside {shown(key)}, but only whole messages can be "
                        "passed over. Give the message itself weight: 0, or remove that key."
                    )


def _may_be_flag(key: str, value: Any) -> bool:
    is_prose = isinstance(value, str) and truth_of(value) is None
    return not is_prose and bool(_LOOKS_LIKE_FLAG.search(_snake_case(key)))


def _continues(previous: Message, turn: Message) -> bool:
    """Tells whether an item goes on with the turn before it.

    ms-swift and OpenAI's Responses API give the reasoning, the text and each call of one turn as items of their own.
    """
    if previous["role"] != "assistant" or _ROLES[_speaker(turn)] != "assistant":
        return False
    is_only_reasoning = REASONING in previous and not previous["content"] and "tool_calls" not in previous
    return is_only_reasoning or _speaker(turn) in _CALLERS


def _joined(first: Message, second: Message) -> Message:
    joined = first | second
    joined["content"] = "\n".join(filter(None, (first["content"], second["content"])))
    if REASONING in first and REASONING in second:
        joined[REASONING] = f"{first[REASONING]}\n\n{second[REASONING]}"
    if "tool_calls" in first:
        joined["tool_calls"] = first["tool_calls"] + second.get("tool_calls", [])
    return joined


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts tools' results like their calls. APIs match them by id, but most templates write no ids."""
    ordered: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "tool" and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())]
            if all(result.get("tool_call_id") in ids for result in run):
                run.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered += run
    return ordered


def _has_null_keys(turn: Message) -> bool:
    """Tells whether a user's message has null calls, as when Arrow gives each message the keys of all others."""
    return _speaker(turn) in ("user", "human") and turn.get("tool_calls", ()) is None


def _options(value: Any) -> dict[str, Any] | None:
    if is_missing(value) or value == "":
        return None
    options = parsed(value, "the column 'chat_template_kwargs'")
    if not isinstance(options, dict):
        raise RowError(f"chat_template_kwargs is {shown(options)}, not an object such as {{'enable_thinking': false}}.")
    return {name: option for name, option in options.items() if option is not None} or None
