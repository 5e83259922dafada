"""What the layouts of `sft` and `dpo` share: the columns beside a chat, and the ways in which a cell holds turns."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from orchestrator.data.chats import listed_turns, with_usual_keys
from orchestrator.data.columns import as_list, first_of, is_missing, parsed
from orchestrator.data.layouts.records import LayoutRequest, Names
from orchestrator.data.parts import text_of
from orchestrator.data.rows import Cells, RowError, shown

WITH_TOOLS = " with tools"

_BEGINS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_NAMES_A_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Context(NamedTuple):
    """The columns that go with a chat, where the rows have them."""

    system: str | None
    tools: str | None
    options: str | None

    @classmethod
    def of(cls, request: LayoutRequest, names: Names, taken: Collection[str] = ()) -> "Context":
        """Finds the columns. Those that a template has `taken` are in the text already."""
        free = [name for name in names if name not in taken]
        # Rows without tools may leave the column out, so the absence of data.tools is judged over all rows.
        tools = [request.keys["tools"]] if "tools" in request.keys else ["tools", "functions", "toolConfig"]
        system = first_of(free, "system", "system_prompt", "system_message", "systemInstruction", "system_instruction")
        return cls(system, first_of(free, *tools), first_of(free, "chat_template_kwargs"))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(filter(None, self))

    def read(self, cells: Cells) -> dict[str, Any]:
        """Returns those keyword arguments of `read_chat` for which the row has a value."""
        given: dict[str, Any] = {}
        if not any(self):
            return given
        for key, column in zip(self._fields, self, strict=True):
            if column and not is_missing(cells[column]) and cells[column] not in ("", [], {}, "[]", "{}"):
                given[key] = cells[column]
        if "system" in given:
            given["system"] = text_of(given["system"], "system")
        return given


def exchange(question: Any, answer: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def messages_in(value: Any, column: str) -> list[Any] | None:
    """Returns the messages of a cell that holds a chat, or None if it holds text. In CSV a chat is JSON text."""
    if isinstance(value, str):
        if _BEGINS_AS_MESSAGES.match(value) and _NAMES_A_SPEAKER.search(value) and value.rstrip().endswith("]"):
            return listed_turns(value, column)
        return None
    items = as_list(value)
    if any(isinstance(item, dict) and _is_message(item) for item in items):
        return items
    return None


def _is_message(item: dict[str, Any]) -> bool:
    keys = with_usual_keys(item).keys()
    return bool(keys & {"role", "from"}) and bool(keys & {"content", "value", "parts", "tool_calls"})


def transcript_in(text: str) -> list[dict[str, Any]] | None:
    """Returns the turns of a text as in Anthropic's HH-RLHF, which begins with `Human:` and ends in an answer."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or parts[-2] != "Assistant":
        return None
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[speaker], "content": said} for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def turns_of(prompt: str, answer: str) -> tuple[list[Any], list[Any]]:
    """Makes turns of a plain prompt and its answer. The prompt may be a transcript that ends in `Assistant:`."""
    transcript = transcript_in(prompt)
    if transcript and not transcript[-1]["content"]:
        return transcript[:-1], exchange("", answer.removeprefix(" "))[1:]
    question, reply = exchange(prompt, answer)
    return [question], [reply]


def history_column(names: Names) -> str | None:
    return first_of(names, "history", "chat_history", "conversation_history")


def read_history(cells: Cells, column: str | None) -> list[Any]:
    """Returns a row's earlier turns, which are LLaMA-Factory's and ms-swift's pairs, or messages."""
    if not column or is_missing(cells[column]) or cells[column] == "":
        return []
    history = parsed(cells[column], "the column 'history'")
    messages = messages_in(history, "history")
    if messages:
        return messages
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError(f"the column 'history' holds {shown(history)}, not a list of [instruction, output] pairs.")
    return [turn for pair in history for turn in exchange(*pair)]
