"""The layouts of preference pairs: a prompt with a better and a worse answer, as texts or as chats."""

import os
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from orchestrator.data.chats import Message, listed_turns, read_chat
from orchestrator.data.columns import as_text, find_column, first_of, folded, optional_text, require_column
from orchestrator.data.layouts.conversations import (
    WITH_TOOLS,
    Context,
    history_column,
    messages_in,
    read_history,
    transcript_in,
    turns_of,
)
from orchestrator.data.layouts.records import Layout, LayoutRequest, Names, Pair, Preference
from orchestrator.data.rows import Cells, RowError, shown

_OPENAI = ("input", "preferred_output", "non_preferred_output")
_FEWEST_WORDS_OF_A_PROMPT = 3

CellReader = Callable[[Cells], Any]


def preference(request: LayoutRequest, names: Names) -> Layout:
    if not request.keys and all(name in names for name in _OPENAI):
        return Layout("OpenAI preferences", _read_openai, _OPENAI)
    chosen, chosen_columns = _value(request, "chosen", names)
    rejected, rejected_columns = _value(request, "rejected", names)
    answer_columns = (*chosen_columns, *rejected_columns)
    prompt, prompt_columns = _prompt(request, [name for name in names if name not in answer_columns], names)
    taken = (*prompt_columns, *answer_columns)
    context_columns = Context.of(request, names, taken)
    history = history_column([name for name in names if name not in taken])
    columns = (*taken, *context_columns.columns, *filter(None, [history]))
    unread = [name for name in names if name not in columns]

    def read(cells: Cells) -> Preference:
        given = prompt(cells) if prompt else None
        answers = (chosen(cells), rejected(cells))
        beside = context_columns.read(cells)
        earlier = read_history(cells, history)
        if any(isinstance(value, list | dict) for value in (given, *answers)):
            return _chats(earlier, given, answers, beside)
        better = as_text(answers[0], "chosen")
        worse = as_text(answers[1], "rejected")
        are_chats = request.as_chats or beside or earlier
        if prompt is None:
            if not request.keys:
                _refuse_unread_prompt(cells, unread, better)
            if are_chats:
                return _chats(earlier, None, _transcripts(better, worse), beside)
            return _with_shared_start(better, worse)
        text = as_text(given, "prompt")
        if are_chats:
            turns, first = turns_of(text, better)
            _, second = turns_of(text, worse)
            return _chats(earlier, turns, (first, second), beside)
        return Preference(Pair(text, better), Pair(text, worse))

    name = "prompt, chosen and rejected" if prompt else "chosen and rejected"
    if context_columns.tools:
        name += WITH_TOOLS
    return Layout(name, read, columns)


def _prompt(request: LayoutRequest, free: Names, names: Names) -> tuple[CellReader | None, tuple[str, ...]]:
    """Gives the function that reads the prompt, and its columns. `free` are those that no answer is read from."""
    if "prompt" in request.keys:
        return _value(request, "prompt", names)
    named = request.keys.get("messages")
    usual = first_of(free, "prompt", "conversations", "messages", "question", "instruction", "query", "input")
    column = require_column(named, names, "messages") if named else usual
    if column is None:
        return None, ()
    if named or column == first_of(free, "conversations", "messages"):
        return lambda cells: listed_turns(cells[column], column), (column,)
    context = first_of([name for name in free if name != column], "input", "context")

    def read(cells: Cells) -> Any:
        extra = optional_text(cells, context)
        turns = messages_in(cells[column], column)
        if turns:
            if extra and not any(extra in message["content"] for message in read_chat(turns, column).messages):
                raise RowError(f"the column {shown(context)} has no place beside a chat. Move its text into a message.")
            return turns
        if not extra:
            return cells[column]
        text = optional_text(cells, column)
        if extra in text and column != find_column("instruction", free):  # a prompt that was made from it
            return text
        if not text:
            return extra
        return f"{text}\n\n{extra}"

    return read, (column, *filter(None, [context]))


def _value(request: LayoutRequest, key: str, names: Names) -> tuple[CellReader, tuple[str, ...]]:
    template = request.template(key)
    cell = template.bind_cell(names)

    def read(cells: Cells) -> Any:
        value = cell(cells)
        return messages_in(value, template.name) or value

    return read, template.columns(names)


def _refuse_unread_prompt(cells: Cells, unread: list[str], answer: str) -> None:
    """Refuses a row whose prompt may be in an unread column.

    Two answers to one question often begin alike, and that start would be taken for the prompt.
    """
    if transcript_in(answer):
        return
    for name in unread:
        text = cells[name]
        if _may_be_prompt(text, name) and str(text).strip() not in answer:
            raise RowError(
                f"the row has no column that is known as a prompt, and nothing reads {shown(name)}. If that is the "
                f"prompt, set data.prompt: {shown('{' + name + '}')}. If both answers begin with the prompt, say so "
                "with data.chosen: '{chosen}'."
            )


def _may_be_prompt(value: Any, column: str) -> bool:
    if messages_in(value, column):
        return True
    if not isinstance(value, str):
        return False
    if folded(column) in ("problem", "task_description", "context") and value:
        return True
    # Some scripts have no spaces between words.
    return len(value.split()) >= _FEWEST_WORDS_OF_A_PROMPT or value.endswith("?") or not value.isascii()


def _with_shared_start(better: str, worse: str) -> Preference:
    shared = os.path.commonprefix([better, worse])  # noqa: RUF071 (these are not paths)
    end = max(shared.rfind(" "), shared.rfind("\n"))
    if end <= 0:
        raise RowError("the row has no prompt, and its answers do not begin with one. Set data.prompt.")
    return Preference(Pair(better[:end], better[end:]), Pair(worse[:end], worse[end:]))


def _transcripts(better: str, worse: str) -> tuple[Any, Any]:
    turns = transcript_in(better), transcript_in(worse)
    if None in turns:
        raise RowError(
            "the row has no prompt, and its texts cannot become chats, as nothing tells where the user's turn ends. "
            "Give the prompt a column of its own, or write the texts as 'Human: ...\\n\\nAssistant: ...'. To train "
            "them as bare texts, remove data.chat_template."
        )
    return turns


def _chats(earlier: list[Any], prompt: Any, answers: tuple[Any, Any], beside: dict[str, Any]) -> Preference:
    better, worse = (_turns(answer, "assistant") for answer in answers)
    # Many sets repeat the prompt at the start of both answers.
    shared = 0
    while shared < min(len(better), len(worse)) - 1 and better[shared] == worse[shared]:
        shared += 1
    given = _merged(_turns(prompt, "user"), better[:shared])
    if earlier:
        systems = len(list(takewhile(lambda turn: _role_and_text(turn)[0] == "system", given)))
        given = given[:systems] + _merged(earlier, given[systems:], are_distinct=True)
    if not given:
        raise RowError("the row has no prompt, and its chats do not begin alike. Set data.prompt or data.messages.")
    chats = []
    for name, turns in (("chosen", better), ("rejected", worse)):
        if turns[shared:] and _role_and_text(turns[shared])[0] in ("system", "user"):
            raise RowError(
                f"message {shared + 1} of {shown(name)} is not the assistant's, and the other answer lacks it. "
                "Give both answers the same prompt."
            )
        chats.append(read_chat(given + turns[shared:], name, given_turns=len(given), **beside))
    if not all(chat.trained for chat in chats):
        raise RowError("one of the two answers has no message of the assistant's. Add it, or drop the row.")
    return Preference(*chats)


def _merged(prompt: list[Any], repeated: list[Any], are_distinct: bool = False) -> list[Any]:
    """Joins the turns of the prompt's column and those that both answers begin with, each of them once."""
    if not prompt or not repeated:
        return prompt + repeated
    of_prompt = [_role_and_text(turn) for turn in prompt]
    of_answers = [_role_and_text(turn) for turn in repeated]
    if _is_within(of_prompt, of_answers):
        return repeated
    for count in range(min(len(prompt), len(repeated)), 0, -1):
        if of_prompt[-count:] == of_answers[:count]:
            return prompt + repeated[count:]
    if all(role == "system" for role, _ in of_answers):
        return repeated + prompt
    if are_distinct or of_prompt[-1][0] != "user" or of_answers[0][0] == "assistant":
        return prompt + repeated
    raise RowError(
        f"the prompt is {shown(of_prompt[-1][1])}, but both answers begin with another, {shown(of_answers[-1][1])}. "
        "Make them agree or, to use that of the answers, set data.prompt: ''."
    )


def _is_within(turns: list[tuple[str, str]], others: list[tuple[str, str]]) -> bool:
    """Tells whether each turn's text is part of one of the others, in the same role and order."""
    remaining = iter(others)  # each search goes on where the last one ended
    for role, text in turns:
        if not any(role == other_role and text in other_text for other_role, other_text in remaining):
            return False
    return True


def _role_and_text(turn: Any) -> tuple[str, str]:
    """Returns a turn's role and text, however it is spelled."""
    message: Message = read_chat([turn], "chosen").messages[0]
    return message["role"], message["content"].strip()


def _turns(value: Any, role: str) -> list[Any]:
    if value is None or isinstance(value, list) or (role == "user" and value == ""):
        return value or []
    if isinstance(value, dict):
        return [value]
    return [{"role": role, "content": value}]


def _read_openai(cells: Cells) -> Preference:
    given, better, worse = (cells[name] for name in _OPENAI)
    if not isinstance(given, dict) or "messages" not in given:
        raise RowError(f"the column 'input' holds {shown(given)}, not an object with messages.")
    return _chats([], listed_turns(given["messages"], "input"), (better, worse), {"tools": given.get("tools")})
