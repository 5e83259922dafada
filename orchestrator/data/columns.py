"""Finding a column by name, and reading a cell as text."""

import datetime
import decimal
import json
import math
import unicodedata
from collections.abc import Collection
from typing import Any

from orchestrator.data.rows import Cells, RowError, measured, printable, shown
from orchestrator.spec.errors import did_you_mean

_MOST_NAMES_LISTED = 12
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_column(wanted: str, names: Collection[str]) -> str | None:
    """Returns the one of `names` that is `wanted`, if need be in another letter case or with stray spaces."""
    if wanted in names:
        return wanted
    alike = [name for name in names if folded(name) == folded(wanted)]
    if len(alike) > 1:
        raise RowError(f"both {shown(alike[0])} and {shown(alike[1])} could be the column '{wanted}'. Rename one.")
    return next(iter(alike), None)


def first_of(names: Collection[str], *wanted: str) -> str | None:
    return next(filter(None, (find_column(name, names) for name in wanted)), None)


def require_column(wanted: str, names: Collection[str], key: str) -> str:
    name = find_column(wanted, names)
    if name is None:
        raise missing_column(wanted, names, key)
    return name


def missing_column(wanted: str, names: Collection[str], key: str) -> RowError:
    nearest = did_you_mean(wanted, (name for name in names if len(name) < 100))
    advice = "If the file has no header, name its columns in 'columns'."
    if nearest.endswith("?"):
        advice = printable(nearest)
    return RowError(
        f"there is no column {shown(wanted)}, which data.{key} needs; the row has {listed(names)}. {advice}"
    )


def listed(names: Collection[str]) -> str:
    words = [shown(name) for name in list(names)[:_MOST_NAMES_LISTED]]
    if len(names) > len(words):
        words.append("...")
    return ", ".join(words) or "no columns"


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def truth_of(value: Any) -> bool | None:
    """Reads true or false as JSON, Python and spreadsheets write them. Returns None for any other value."""
    if not isinstance(value, str | int | float):
        return None
    return _TRUTHS.get(str(value).strip().lower())


def as_list(value: Any) -> list[Any]:
    """Reads a value that may be one item or a list of them."""
    return value if isinstance(value, list) else [value]


def parsed(value: Any, what: str) -> Any:
    """Parses JSON text, which is how lists and objects come in CSV files and in the arguments of tool calls."""
    if not isinstance(value, str):
        return value
    try:
        return measured((0, 0), {what: json.loads(value)}).cells[what]
    except (ValueError, RecursionError):
        raise RowError(f"{what} holds {shown(value)}, which is not valid JSON. Write it with json.dumps.") from None
    except RowError as error:
        raise RowError(error.reason) from None


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        raise RowError(
            f"the column {shown(column)} has no value (null). Fill it in, with '' for none, or drop the row."
        )
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda inner: as_text(inner, column))
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise RowError(f"the column {shown(column)} holds {type(value).__name__}, not text. Convert it to text.")


def optional_text(cells: Cells, column: str | None) -> str:
    if column is None or is_missing(cells[column]):
        return ""
    return as_text(cells[column], column)
