"""Counts of what happened to the rows of a source."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.data.rows import Place

_PLACES_KEPT = 3
_UNKNOWN_TEXTS_KEPT = 8


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[Place]] = field(default_factory=dict)
    """The first few places of each kind that was noted."""
    lengths: Counter[int] = field(default_factory=Counter)
    """How many examples have each number of tokens, before any is cut."""
    layouts: Counter[str] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)
    label_places: dict[str, Place] = field(default_factory=dict)
    """Where each label first occurs."""
    unknown_texts: list[str] = field(default_factory=list)
    """The first few that the tokenizer does not know."""
    unread_columns: Counter[str] = field(default_factory=Counter)
    unread_keys: Counter[str] = field(default_factory=Counter)
    """Keys of messages and of `chat_template_kwargs` that the chat template has no use for."""

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def note(self, kind: str, place: Place) -> None:
        """Counts something that the user should hear of. `notices.py` has the words for each kind."""
        self.counts[kind] += 1
        self._keep(kind, [place])

    def note_label(self, label: str, place: Place) -> None:
        self.labels[label] += 1
        self.label_places.setdefault(label, place)

    def note_unknown(self, text: str) -> None:
        if len(self.unknown_texts) < _UNKNOWN_TEXTS_KEPT and text[:20] not in self.unknown_texts:
            self.unknown_texts.append(text[:20])

    @property
    def unknown_tokens(self) -> int:
        """Those that stand for lost text."""
        return max(self.counts["unknown_tokens"] - self.counts["typed_unknown_tokens"], 0)

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)
        self.layouts.update(other.layouts)
        self.labels.update(other.labels)
        self.unread_columns.update(other.unread_columns)
        self.unread_keys.update(other.unread_keys)
        for text in other.unknown_texts:
            self.note_unknown(text)
        for label, place in other.label_places.items():
            self.label_places.setdefault(label, place)
        for kind, places in other.places.items():
            self._keep(kind, places)

    def add_once(self, of_row: "Tally", place: Place) -> None:
        """Adds what was found in the several answers of one row. A fault that they share is noted once."""
        self.counts.update(form for form in ("chats", "bare") if of_row.counts[form])
        self.unread_keys.update(of_row.unread_keys)
        for kind in of_row.places:
            self.note(kind, place)

    def _keep(self, kind: str, places: list[Place]) -> None:
        self.places[kind] = (self.places.get(kind, []) + places)[:_PLACES_KEPT]
