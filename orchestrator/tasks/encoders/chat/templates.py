"""The value of `data.chat_template`, as Jinja text."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from orchestrator.spec.data import NAMED_CHAT_TEMPLATES, is_template_file
from orchestrator.spec.errors import JobError
from orchestrator.tasks.encoders.chat.rendering import mentions, source_of

MAX_TEMPLATE_BYTES = 2**20

RESERVED_VARIABLES = {
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "sanitize_control_tokens"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
"""The names that transformers gives a template, or takes for itself."""

# One template, with a way to open and to close a turn filled in. Reasoning and tools are in tags, as in Qwen.
_TURNS = r"""
{%- if tools %}
    {{- opening('system') + 'You can call these tools:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '</tools>\nWrite a call as <tool_call>{"name": ..., "arguments": ...}</tool_call>.' + closing('system') }}
{%- endif %}
{%- for message in messages %}
    {%- set content = message.content or '' %}
    {{- opening(message.role) }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- content }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {{- ('\n' if content or not loop.first else '') + '<tool_call>' + function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- closing(message.role) }}
{%- endfor %}
{%- if add_generation_prompt %}{{ opening('assistant') }}{% endif %}"""

_FRAMES = {
    "chatml": (r"'<|im_start|>' + role + '\n'", r"'<|im_end|>\n'"),
    "plain": (r"role | capitalize + ':\n'", r"(eos_token if role == 'assistant' else '') + '\n\n'"),
}


def jinja_text(value: str, *, with_start_token: bool = False) -> str:
    """`with_start_token` makes a built-in template begin with it, for models that expect that."""
    if value in _FRAMES:
        opening, closing = _FRAMES[value]
        macros = (
            "{%- macro opening(role) %}{{ " + opening + " }}{% endmacro %}\n"
            "{%- macro closing(role) %}{{ " + closing + " }}{% endmacro %}"
        )
        start = "\n{{- bos_token }}" if with_start_token else ""
        return macros + start + _TURNS
    return _read(Path(value)) if is_template_file(value) else value


def with_defaults(template: Any, variables: dict[str, Any]) -> Any:
    """Writes `data.chat_template_kwargs` into a template, or into each of several, as the defaults of its variables.

    So the saved model gets the prompts that it was trained on, and whoever uses it can still give other values.
    """
    lines = []
    for name, value in variables.items():
        if not name.isidentifier() or name in RESERVED_VARIABLES:
            raise JobError(f"data.chat_template_kwargs: {name!r} is no option of a chat template. Remove it.")
        if not mentions(source_of(template), name):
            words = set(re.findall(r"[a-z_]{5,}", source_of(template)))
            nearest = "".join(f" Did you mean '{word}'?" for word in get_close_matches(name, words, 1, 0.75))
            raise JobError(f"data.chat_template_kwargs: the chat template does not read {name!r}. Remove it.{nearest}")
        # Python writes JSON's values as Jinja reads them.
        lines.append(f"{{%- if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n")
    defaults = "".join(lines)
    if isinstance(template, dict):
        return {name: defaults + text.removeprefix(defaults) for name, text in template.items()}
    return defaults + template.removeprefix(defaults)


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise JobError(
                f"data.chat_template: {path} is over {MAX_TEMPLATE_BYTES:,} bytes, too large for a template."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise JobError(
            f"data.chat_template: cannot read {path}: {error.strerror}. "
            f"Give a Jinja file, Jinja text, or one of {', '.join(NAMED_CHAT_TEMPLATES)}."
        ) from None
    except UnicodeDecodeError:
        raise JobError(f"data.chat_template: {path} is not UTF-8. Save it as UTF-8.") from None
