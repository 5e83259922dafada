"""JSON that every parser accepts."""

from typing import Any

import pydantic_core


def to_json(value: Any, indent: int | None = None, ensure_ascii: bool = False) -> str:
    """Returns JSON in which models are objects, and numbers that are not finite are null."""
    return pydantic_core.to_json(value, indent=indent, ensure_ascii=ensure_ascii, inf_nan_mode="null").decode()
