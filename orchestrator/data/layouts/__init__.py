"""From a row's columns to a record, such as a document, a prompt with its completion, or a chat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.data.columns import is_missing
from orchestrator.data.excerpts import Excerpt
from orchestrator.data.layouts.labelled import labelled_text, multiple_choice
from orchestrator.data.layouts.preferences import preference
from orchestrator.data.layouts.records import Layout, LayoutRequest, Names, Record
from orchestrator.data.layouts.supervised import supervised, unanswered
from orchestrator.data.layouts.unread import Unread
from orchestrator.data.rows import Cells, Row, RowError
from orchestrator.data.tally import Tally
from orchestrator.data.templates import Template

_TEMPLATE_KEYS = ("text", "prompt", "completion", "chosen", "rejected")


def _document(request: LayoutRequest, names: Names) -> Layout:
    fill = request.template("text").bind(names)

    def read(cells: Cells) -> str | Excerpt:
        return cells["text"] if isinstance(cells.get("text"), Excerpt) else fill(cells)

    return Layout("text", read, request.template("text").columns(names))


def _columns(request: LayoutRequest, names: Names) -> Layout:
    """For a task of the user's: the cells, and each template's text under its key."""
    fills = {key: request.template(key).bind(names) for key in request.keys}
    return Layout("columns", lambda cells: cells | {key: fill(cells) for key, fill in fills.items()}, tuple(names))


_OF_TASK: dict[str, Callable[[LayoutRequest, Names], Layout]] = {
    "text": _document,
    "sft": supervised,
    "classification": labelled_text,
    "multiple_choice": multiple_choice,
    "dpo": preference,
    "prompts": unanswered,
}


@dataclass(frozen=True)
class Layouts:
    """Chooses each row's layout by the job's keys or, where there are none, by the row's columns."""

    task: str
    """Or `prompts`, for the prompts alone of any task that writes answers."""
    keys: dict[str, Any]
    has_chat_template: bool = False
    needs_labels: bool = True
    as_chats: bool = False

    def __post_init__(self) -> None:
        """Refuses bad syntax before any row is read."""
        for key in self.keys.keys() & _TEMPLATE_KEYS:
            Template(self.keys[key], key)
        for choice in choices if isinstance(choices := self.keys.get("choices"), list) else ():
            Template(choice, "choices")

    def can_read(self, names: Sequence[str]) -> bool:
        try:
            self._choose([name.strip() for name in names])
        except RowError:
            return False
        return True

    def records(self, rows: Sequence[Row], tally: Tally) -> list[Record]:
        chosen: dict[tuple[str, ...], tuple[Layout, Unread]] = {}
        records = []
        for row in rows:
            try:
                names = tuple(row.cells)
                if names not in chosen:
                    names = self._deciding_columns(row.cells)
                if names not in chosen:
                    layout = self._choose(names)
                    chosen[names] = layout, Unread([name for name in names if name not in layout.columns], self.task)
                layout, unread = chosen[names]
                records.append(layout.read(row.cells))
            except RowError as error:
                raise RowError(error.reason, row.place) from None
            tally.layouts[layout.name] += 1
            if layout.prompt_columns and all(row.cells[column] == "" for column in layout.prompt_columns):
                tally.note("empty_prompt", row.place)
            if self.needs_labels and unread.is_watching:  # rows that get predictions bring along whatever they like
                unread.note(row, tally)
        return records

    def _deciding_columns(self, cells: Cells) -> tuple[str, ...]:
        """A table with rows of several layouts has the columns of all, and a row has nulls in those of the others."""
        filled = tuple(name for name, cell in cells.items() if not is_missing(cell))
        is_mixed = len(filled) < len(cells) and not self.can_read(list(cells)) and self.can_read(filled)
        return filled if is_mixed else tuple(cells)

    def _choose(self, names: Names) -> Layout:
        request = LayoutRequest(self.keys, self.has_chat_template, self.needs_labels, self.as_chats)
        return _OF_TASK.get(self.task, _columns)(request, names)
