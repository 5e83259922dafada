"""Reading a number as people and spreadsheets write it."""

import decimal
import math
import re
from typing import Any

from orchestrator.data.columns import is_missing
from orchestrator.data.rows import RowError, shown

_LARGEST = 1e30  # its square still fits the sums of an evaluation
_LONGEST_TEXT = 64
_CURRENCIES = "$€£¥₹"
# Full-width forms, and the minus sign. Unicode's own NFKC would also make 102 of 10².
_AS_ASCII = {ord(plain) + 0xFEE0: plain for plain in "0123456789.,+-%"} | {0x2212: "-"}
_PLAIN = re.compile(r"(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"\d*,\d+(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")


def number_in(value: Any, column: str) -> float:
    """Reads `3.5`, `3,5`, `1,234.5`, `1.234,5`, `1 234`, `1e-3` and `$12`. A percentage keeps its digits: 45% is 45."""
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        raise RowError(f"the number in the column {shown(column)} is missing. Fill it in, or drop the row.")
    if isinstance(value, list) and len(value) == 1:
        return number_in(value[0], column)
    number = math.nan
    if isinstance(value, int | float | decimal.Decimal):
        number = float(decimal.Decimal(value))  # a huge integer becomes infinite, and raises nothing
    elif isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        number = _written(value, column)
    if not abs(number) <= _LARGEST:
        raise RowError(
            f"the column {shown(column)} holds {shown(value)}, which is no finite number. Correct it, or drop the row."
        )
    return number


def _written(typed: str, column: str) -> float:
    """Gives NaN for a text that is no number."""
    text = typed.translate(_AS_ASCII).strip().removesuffix("%").strip(_CURRENCIES).strip()
    sign = -1 if text.startswith("-") else 1
    digits = re.sub(rf"\A[+-]?[{_CURRENCIES}]?", "", text)
    if _PLAIN.fullmatch(digits):
        return sign * float(digits)
    if _AMBIGUOUS.fullmatch(digits):
        whole, fraction = digits.replace(",", ""), digits.replace(",", ".")
        raise RowError(
            f"the column {shown(column)} holds {shown(typed)}, which could be {whole} or {fraction}. Save the column "
            "without separators of thousands, and with a point before decimals."
        )
    if _DECIMAL_COMMA.fullmatch(digits):
        return sign * float(digits.replace(",", "."))
    if grouped := _GROUPED.fullmatch(digits):
        whole, separator, fraction = grouped.groups("0")
        return sign * float(f"{whole.replace(separator, '')}.{fraction}")
    return math.nan
