"""What a row is read as, before it is tokenized."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from orchestrator.data.chats import Chat
from orchestrator.data.excerpts import Excerpt
from orchestrator.data.rows import Cells
from orchestrator.data.templates import Template


class Pair(NamedTuple):
    prompt: str
    completion: str


class Labelled(NamedTuple):
    text: str
    label: str | None
    """None in a row whose label is to be predicted."""


class Question(NamedTuple):
    prompt: str
    choices: list[str]
    label: int | None


class Preference(NamedTuple):
    chosen: Pair | Chat
    rejected: Pair | Chat


Record = str | Excerpt | Pair | Chat | Labelled | Question | Preference | Cells
Names = Collection[str]


class Layout(NamedTuple):
    name: str
    read: Callable[[Cells], Record]
    columns: tuple[str, ...]
    """All that it reads."""
    prompt_columns: tuple[str, ...] = ()


class LayoutRequest(NamedTuple):
    """What the job says about a source's layout."""

    keys: dict[str, Any]
    has_chat_template: bool
    needs_labels: bool
    as_chats: bool
    """Whether plain prompts and answers become chats."""

    def template(self, key: str) -> Template:
        return Template(self.keys.get(key, f"{{{key}}}"), key)
