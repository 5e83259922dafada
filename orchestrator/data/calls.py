"""Tools and their calls, as OpenAI, Anthropic, Gemini, Bedrock, LLaMA-Factory and ms-swift spell them."""

import json
import re
from typing import Any

from orchestrator.data.columns import as_list, as_text, is_missing, parsed
from orchestrator.data.rows import RowError, shown

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_DECLARATION_KEYS = ("functionDeclarations", "function_declarations")
_MAY_BE_NULL = ("default", "const", "example")
_START_OF_CALLS = re.compile(r'<tool_call>|(\[\s*)?\{\s*"')
_ENCODED_TWICE = re.compile(r'"\{.*\}"$')
_BETWEEN_CALLS = re.compile(r"(\s|</?tool_call>)*")


class TypedArguments(dict[str, Any]):
    """Arguments that were given as JSON text, which a template that takes text gets as it was typed."""

    text: str


def read_call(call: Any) -> dict[str, Any]:
    """Returns a tool call in OpenAI's form, with its arguments parsed."""
    call = _with_function(parsed(call, "a tool call"), "tool call")
    function = call["function"]
    keys = [key for key in _ARGUMENT_KEYS if function.get(key) not in (None, "")]
    unknown = [key for key, value in function.items() if key not in (*keys[:1], "name", "id", "type") and value]
    if unknown:
        raise RowError(
            f"the call of {shown(function['name'])} has the key {shown(unknown[0])}, which is not read. "
            "Put all that the tool is to get into 'arguments'."
        )
    given = function[keys[0]] if keys else {}
    if isinstance(given, str) and _ENCODED_TWICE.match(given):
        given = parsed(given, "'arguments' of a tool call")
    # Most templates write the arguments as JSON themselves, and would quote text a second time.
    arguments = _as_json(parsed(given, "'arguments' of a tool call"))
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = TypedArguments(arguments)
        arguments.text = given
    read = {key: value for key, value in call.items() if value is not None}
    if function.get("id"):
        read["id"] = function["id"]
    # The keys stay in the order of the data, as some templates write the whole object.
    named = {key: value for key, value in function.items() if key in ("name", "arguments")}
    return read | {"function": named | {"arguments": arguments}}


def _as_json(value: Any) -> Any:
    """Turns dates and decimals from Parquet into text, as a template gets nothing but JSON's types."""
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_json(inner) for inner in value]
    if isinstance(value, str | int | float | None):
        return value
    return as_text(value, "arguments")


def calls_in_text(content: Any) -> tuple[str | None, list[Any] | None]:
    """Splits a message whose role says that it calls into its text, such as reasoning, and its calls."""
    if not isinstance(content, str):
        return None, content
    after_reasoning = content.rfind("</think>") + 1
    start = _START_OF_CALLS.search(content, after_reasoning)
    if not start:
        return None, parsed(content, "the tool call")
    calls: list[Any] = []
    position = _next_call(content, start.start())
    while position < len(content):
        try:
            end = json.JSONDecoder().raw_decode(content, position)[1]
        except (ValueError, RecursionError):
            end = len(content)
        found = parsed(content[position:end], "the tool call")
        calls += as_list(found)
        position = _next_call(content, end)
    return content[: start.start()].rstrip(), calls


def _next_call(content: str, position: int) -> int:
    gap = _BETWEEN_CALLS.match(content, position)
    assert gap, "it matches the empty text too"
    return gap.end()


def read_tools(value: Any) -> tuple[list[dict[str, Any]] | None, bool]:
    """Returns the tools, and whether Arrow had padded them with nulls to give all of a column the same keys."""
    if is_missing(value) or value == "":
        return None, False
    given = parsed(value, "the column of tools")
    if isinstance(given, dict) and "tools" in given:  # Bedrock's toolConfig
        given = given["tools"]
    if not isinstance(given, list):
        raise RowError(f"the tools are {shown(given)}, not a list of functions.")
    tools = [_tool(function) for tool in given for function in _declared(parsed(tool, "a tool"))]
    is_padded = _has_padding(tools)
    if is_padded:
        tools = _without_nulls(tools)
    return tools or None, is_padded


def _declared(tool: Any) -> list[Any]:
    if not isinstance(tool, dict):
        return [tool]
    for key in _DECLARATION_KEYS:
        if isinstance(tool.get(key), list):
            return list(tool[key])
    return [tool.get("toolSpec") or tool]


def _tool(tool: Any) -> dict[str, Any]:
    tool = _with_function(tool, "tool")
    function = {}
    for key, value in tool["function"].items():
        if key in _SCHEMA_KEYS and isinstance(value, dict):
            function["parameters"] = value.get("json", value)
        elif key == "parameters" and isinstance(value, str) and value.startswith("{"):
            function[key] = parsed(value, "'parameters' of a tool")
        elif (key, value) != ("type", "function"):
            function[key] = value
    return tool | {"function": function}


def _with_function(value: Any, kind: str) -> dict[str, Any]:
    if isinstance(value, dict) and value.get("function") is not None:
        wrapped = value
    elif isinstance(value, dict):
        wrapped = {"function": {key: inner for key, inner in value.items() if key != "function"}}
    else:
        wrapped = {"function": value}
    if not isinstance(wrapped["function"], dict) or not isinstance(wrapped["function"].get("name"), str):
        raise RowError(f"the {kind} {shown(value)} has no name. It needs {{'function': {{'name': ...}}}}.")
    if wrapped.get("type"):
        return wrapped
    return {"type": "function", **{key: inner for key, inner in wrapped.items() if key != "type"}}


def _has_padding(value: Any) -> bool:
    """Tells whether a schema has nulls, at other keys than the few that can mean null."""
    if isinstance(value, list):
        return any(map(_has_padding, value))
    if not isinstance(value, dict):
        return False
    return any(inner is None or _has_padding(inner) for key, inner in value.items() if key not in _MAY_BE_NULL)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    return value


def without_padding(function: dict[str, Any], tools: list[dict[str, Any]] | None, is_padded: bool) -> bool:
    """Removes the null arguments that Arrow has added to a call. Returns False if some stay that may be such."""
    arguments = function["arguments"]
    if isinstance(arguments, TypedArguments) or not isinstance(arguments, dict):  # Arrow leaves text alone
        return True
    cleaned = _without_nulls(arguments)
    if cleaned == arguments:
        return True
    schemas = [
        tool["function"].get("parameters") for tool in tools or () if tool["function"]["name"] == function["name"]
    ]
    known = {}
    if schemas and isinstance(schemas[0], dict):
        known = schemas[0].get("properties", schemas[0])
    is_foreign = bool(schemas) and any(value is None and key not in known for key, value in arguments.items())
    if is_padded or is_foreign:
        function["arguments"] = cleaned
    return is_padded or bool(schemas)
