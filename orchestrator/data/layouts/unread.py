"""The columns that a row's layout does not read: text or images that would be lost, and marks on bad answers."""

import re

from orchestrator.data.columns import folded, is_missing, truth_of
from orchestrator.data.parts import MEDIA_COLUMNS
from orchestrator.data.rows import Row
from orchestrator.data.tally import Tally

LIKELY_MEANT = {
    *("system", "system_prompt", "history", "context", "input", "instruction", "question", "passage", "documents"),
    *("reasoning", "reasoning_content", "thinking", "rationale", "tools", "functions", "chat_template_kwargs"),
    *("weight", "loss_mask", "loss_scale", "mask", "text_pair", "chat_history", "is_correct"),
    *MEDIA_COLUMNS,
}
"""Columns that tools read as part of an example, so that leaving one out is more likely a mistake than a choice."""

_VERDICTS = ("label", "kto_tag")
_VERDICTS_IN_WORDS = {"desirable": True, "undesirable": False, "chosen": True, "rejected": False}
_NUMBER = re.compile(r"[\s\d.,:+-]*")


class Unread:
    """Looks through these columns in rows that all have them."""

    def __init__(self, columns: list[str], notes_verdicts: bool) -> None:
        self._verdicts = [column for column in columns if notes_verdicts and folded(column) in _VERDICTS]
        self._media = [column for column in columns if folded(column) in MEDIA_COLUMNS]
        self._not_yet_named = columns
        self.is_watching = bool(columns)

    def note(self, row: Row, tally: Tally) -> None:
        for column in self._verdicts:
            _note_verdict(row, column, tally)
        for column in self._media:
            if _is_worth_naming(column, row.cells[column]):
                tally.note("media", row.place)
                break
        if named := [column for column in self._not_yet_named if _is_worth_naming(column, row.cells[column])]:
            tally.unread_columns.update(named)
            self._not_yet_named = [column for column in self._not_yet_named if column not in named]


def _note_verdict(row: Row, column: str, tally: Tally) -> None:
    """A 0 is a verdict only where the column has nothing but truth values, which all rows together tell."""
    value = row.cells[column]
    truth = _VERDICTS_IN_WORDS.get(str(value).strip().lower(), truth_of(value))
    if truth is None and not is_missing(value) and value != "":
        tally.counts["other_labels"] += 1
    elif truth is False:
        tally.note("undesirable", row.place)
        if str(value).strip().lower() == "false":
            tally.counts["false_labels"] += 1


def _is_worth_naming(column: str, value: object) -> bool:
    if is_missing(value) or value in ("", [], {}):
        return False
    if folded(column) in LIKELY_MEANT or isinstance(value, list | dict):
        return True
    return isinstance(value, str) and not _NUMBER.fullmatch(value) and truth_of(value) is None
