"""The part of the check of chats that is about the tools on offer, which each template writes in its own notation."""

from collections.abc import Iterator
from typing import Any

from orchestrator.data.rows import shown
from orchestrator.tasks.encoders.chat.pieces import PieceError, quoted_spellings

Tools = list[dict[str, Any]]

_NAME = "Qztool{}zQ"
_DESCRIPTION = "Qzabout{}zQ"


def stand_ins(tools: Tools | None) -> Tools | None:
    """Returns the tools of an outline. Two are enough to show a template that writes only the first."""
    if not tools:
        return None
    return [stand_in(number) for number in range(min(len(tools), 2))]


def stand_in(number: int) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
    function = {"name": _NAME.format(number), "description": _DESCRIPTION.format(number), "parameters": parameters}
    return {"type": "function", "function": function}


def require_tools_placed(tools: Tools | None, outline: str, placed: int) -> None:
    for number, tool in enumerate((tools or [])[:2]):
        name = shown(tool["function"]["name"])
        if _NAME.format(number) not in outline:
            raise PieceError(f"the chat template leaves out the tool {name}.", "tool", placed)
        if outline.count(_DESCRIPTION.format(number)) > 1:
            raise PieceError(f"the chat template writes the tool {name} more than once.", "tool", placed)


def require_tools_whole(tools: Tools, prompt: str) -> None:
    """Refuses a prompt that lacks the name or the description of a tool, or of one of its parameters."""
    for tool in tools:
        function = tool["function"]
        parts = [("the tool", function["name"]), ("the description of the tool", function.get("description"))]
        for key, schema in _parameters(function).items():
            parts.append((f"the parameter {shown(key)} of the tool", key))
            if isinstance(schema, dict):
                parts.append((f"the description of {shown(key)} in the tool", schema.get("description")))
        for words, text in parts:
            if isinstance(text, str) and not _is_in(text, prompt):
                raise PieceError(f"the chat template leaves out {words} {shown(function['name'])}.", "tool")


def has_details(tools: Tools, prompt: str) -> bool:
    """Tells whether the prompt has allowed values and nested parameters, for which some notations have no place."""
    schemas = (schema for tool in tools for schema in _parameters(tool["function"]).values())
    return all(_is_in(text, prompt) for schema in schemas for text in _details(schema))


def _parameters(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def _details(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    allowed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    yield from (text for text in (schema.get("description"), *allowed) if isinstance(text, str))
    yield from _details(schema.get("items"))
    if isinstance(schema.get("properties"), dict):
        for key, inner in schema["properties"].items():
            yield key
            yield from _details(inner)


def _is_in(text: str, prompt: str) -> bool:
    return text.strip() in prompt or any(spelling in prompt for spelling in quoted_spellings(text.strip()))
