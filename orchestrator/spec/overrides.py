"""Dotted `key=value` overrides."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from orchestrator.spec.errors import JobError
from orchestrator.spec.keys import annotation_at
from orchestrator.spec.section import typed
from orchestrator.spec.yaml_text import parse

_SHORT_FORMS = ("task", "adapter", "optimizer")
# Two ways to say one thing, so an override of either replaces the other.
_ALTERNATIVES = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def from_arguments(arguments: Iterable[str], root: type[BaseModel]) -> dict[str, Any]:
    """Parses the overrides of a command line.

    Values are read as YAML, except at keys that hold text, so that `data.prompt=Q: {question}` needs no quotes.
    """
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise JobError(f"'{argument}' is not an override. Write key=value, as in train.steps=100.")
        if annotation_at(root, key.split(".")) in (str, str | None) and text != "null":
            overrides[key] = text
        else:
            overrides[key] = parse(text, f"override '{key}'")
    return overrides


def apply(sections: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a job's sections with the overrides in place. `None` removes a key."""
    for key, value in overrides.items():
        sections = _with_value(sections, key.split("."), value, key)
        other = _ALTERNATIVES.get(key)
        if other and value is not None and other not in overrides:
            sections = _without(sections, other)
    return dict(sections)


def _without(sections: dict[str, Any], key: str) -> dict[str, Any]:
    section, name = key.split(".")
    return {**sections, section: {other: value for other, value in sections[section].items() if other != name}}


def _with_value(mapping: dict[str, Any], parts: list[str], value: Any, key: str) -> dict[str, Any]:
    name, *rest = parts
    if rest:
        inner = mapping.get(name)
        if name in _SHORT_FORMS:
            inner = typed(inner)
        if not isinstance(inner, dict | None):
            raise JobError(f"cannot set '{key}', because '{name}' is not a mapping. Give '{name}' as a whole.")
        return {**mapping, name: _with_value(inner or {}, rest, value, key)}
    if value is None and name in mapping:
        return {other: kept for other, kept in mapping.items() if other != name}
    return {**mapping, name: value}
