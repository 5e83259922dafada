"""Dotted keys, such as `train.steps`: their types, their descriptions and their values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Returns the first model inside unions, lists and `Annotated`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def annotation_at(root: type[BaseModel], parts: Sequence[str | int]) -> Any:
    """Returns the type at a key. Parts that name no field, such as positions in a list, are passed over."""
    annotation: Any = root
    for part in parts:
        section = section_in(annotation)
        if section and part in section.model_fields:
            annotation = section.model_fields[str(part)].annotation
    return annotation


def all_keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str | None]]:
    """Yields every dotted key below `section`, with its description."""
    for name, field in section.model_fields.items():
        yield prefix + name, field.description
        inner = section_in(field.annotation)
        if inner:
            yield from all_keys(inner, f"{prefix}{name}.")


def flattened(sections: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values of a job's sections, each with its dotted key."""
    for key, value in sections.items():
        if isinstance(value, dict) and key != "label_map":
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
