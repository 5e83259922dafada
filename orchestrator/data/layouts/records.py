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
    """All the columns that it reads."""
    prompt_columns: tuple[str, ...] = ()


class LayoutRequest(NamedTuple):
    """What the job says about a source's layout."""

    keys: dict[str, Any]
    has_chat_template: bool
    needs_labels: bool
    as_chats: bool
    """Whether plain prompts and answers become chats."""

    def template(self, key: str) -> Template:
        """Returns the job's template for a key, or else one that reads the column of that name."""
        return Template(self.keys.get(key, f"{{{key}}}"), key)


class LayoutRules(NamedTuple):
    """How one task reads rows."""

    name: str
    """Stands for the rules in the keys of the cache."""
    choose: Callable[[LayoutRequest, Names], Layout]
    """Returns the layout of rows with these columns, or raises `RowError`."""
    reads_whole_files: bool = False
    """Whether a plain text file may be one document, which then comes in excerpts."""
    refuses_bad_answers: bool = False
    """Whether rows that a column marks as bad answers are refused, as they would be learned like good ones."""
