"""Which of a file's columns a model with a head should read, for `init`."""

import re
from collections.abc import Sequence

from orchestrator.data.columns import first_of, folded, is_missing
from orchestrator.data.rows import Cells
from orchestrator.tasks.guessing import CONTEXT_NAMES, LABEL_NAMES, Columns

_BESIDE_A_TEXT = ("subject", "headline", "question", "text_pair", "hypothesis")
_NUMBERING = {"id", "idx", "uid", "uuid", "index", "unnamed"}
_ABOUT_THE_LABEL = {*LABEL_NAMES, "target", "explanation", "rationale", "reason", "justification"}
_FEWEST_ROWS_OF_A_CATEGORY = 3
_LETTER = re.compile(r"[^\W\d_]")


def text_template(columns: Columns, label: str) -> str:
    """Returns `data.text` for a file whose column `label` is to be learned. It is empty if there is nothing to read."""
    return "\n".join(f"{{{name}}}" for name in _input_columns(columns.names, label, columns.rows))


def _input_columns(names: list[str], label: str, rows: Sequence[Cells]) -> list[str]:
    """Returns the columns of text, without those that give the label away or only number the rows."""
    columns = []
    for name in names:
        is_mostly_empty = 2 * sum(is_missing(row.get(name)) for row in rows) > len(rows)
        if not (name == label or _words(name) & _NUMBERING or set(name) & set("{}") or is_mostly_empty):
            columns.append(name)
    unlike_label = [name for name in columns if folded(name) == "text" or not _tells_the_label(name, label, rows)]
    texts = [name for name in unlike_label if not _words(name) & {*_ABOUT_THE_LABEL, folded(label)}]
    texts = texts or unlike_label or columns[:1]
    if first_of(texts, "text"):
        return [name for name in texts if folded(name) in ("text", *CONTEXT_NAMES, *_BESIDE_A_TEXT)]
    prose = [name for name in texts if any(_LETTER.search(str(row.get(name) or "")) for row in rows)]
    return prose or texts


def _words(name: str) -> set[str]:
    """Splits a name in snake case or camel case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[a-z]+", spaced.lower()))


def _tells_the_label(name: str, label: str, rows: Sequence[Cells]) -> bool:
    """Tells whether the column is the label in other words, or a finer category from which the label follows."""
    pairs = {(repr(row.get(name)), repr(row.get(label))) for row in rows}
    values = {value for value, _ in pairs}
    labels = {value for _, value in pairs}
    if len(values) < len(pairs):  # some value goes with two labels
        return False
    is_finer = len(labels) > 1 and _FEWEST_ROWS_OF_A_CATEGORY * len(values) <= len(rows)
    return is_finer or len(values) == len(labels) < len(rows)
