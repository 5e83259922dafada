"""The check that every piece of a chat is in its example whole, once and in its role."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from orchestrator.data.chats import read_chat
from orchestrator.data.layouts.supervised import exchange
from orchestrator.data.rows import RowError
from tests.data.helpers import GPT2
from tests.tasks.encoders.helpers import answers_in, supervised

# Writes every piece through one macro, which commits the row's `fault` on one of them. That one is chosen by its
# place, which the outline shows, or by a word in it, which only the real text does.
FAULTY = """
{%- macro piece(text, place) %}
    {%- if place != victim and not (word and word in text) %}{{ text }}
    {%- elif fault == 'double' %}{{ text }} {{ text }}
    {%- elif fault == 'cut' %}{{ text[:-2] }}
    {%- elif fault == 'change' %}{{ text | upper }}
    {%- elif fault == 'none' %}{{ text }}{% endif %}
{%- endmacro %}
{%- macro pieces(write) %}
    {%- for m in messages %}{% set n = loop.index0 | string %}
        {{- '<|im_start|>' + m.role + '\n' if write == piece }}
        {%- if m.reasoning_content %}{{ write(m.reasoning_content, n + 'r') }}{{ '|' if write == piece }}{% endif %}
        {%- if m.content %}{{ write(m.content, n + 't') }}{% endif %}
        {%- for c in m.tool_calls or [] %}
            {{- '(' if write == piece }}{{ write(c.function.name, n + 'c' ~ loop.index0) }}{{ ':' if write == piece }}
            {{- write(c.function.arguments.key, n + 'a' ~ loop.index0) }}
        {%- endfor %}
        {{- '<|im_end|>\n' if write == piece }}
    {%- endfor %}
{%- endmacro %}
{%- macro moved(text, place) %}{{ text if place == victim or (word and word in text) }}{% endmacro %}
{%- if fault == 'move' %}{{ pieces(moved) }}{% endif %}
{{- pieces(piece) }}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

NOISE = st.lists(st.sampled_from(["a", " b", "\n", "user", "猫", '"', "assistant\n"]), max_size=3).map("".join)


@st.composite
def chats(draw):
    """A chat, and for the place of each piece a word that only it has."""
    messages, words = [], {}

    def text(place):
        words[f"{len(messages)}{place}"] = word = f"word{len(words)}x"
        return f"{word}{draw(NOISE)} end"

    if draw(st.booleans()):
        messages.append({"role": "system", "content": text("t")})
    for _ in range(draw(st.integers(1, 2))):
        messages.append({"role": "user", "content": text("t")})
        if count := draw(st.integers(0, 2)):
            calls = [{"name": text(f"c{n}"), "arguments": {"key": text(f"a{n}")}} for n in range(count)]
            messages.append({"role": "assistant", "tool_calls": calls})
            for _ in calls:
                messages.append({"role": "tool", "content": text("t")})
        reasoning = {"reasoning_content": text("r")} if draw(st.booleans()) else {}
        messages.append({"role": "assistant", "content": text("t"), **reasoning})
    return messages, words


@settings(max_examples=150, derandomize=True, deadline=None)
@given(chats(), st.sampled_from(["drop", "double", "move", "cut", "change"]), st.booleans(), st.data())
def test_a_piece_that_is_dropped_doubled_moved_or_changed_is_caught(chat, fault, by_word, data):
    messages, words = chat
    place = data.draw(st.sampled_from(sorted(words)))
    is_name, is_argument = "c" in place, "a" in place
    # What vendors do: system text moves, a call's name is repeated, and the first piece is first anyway.
    assume(not (fault == "move" and (place == "0t" or (place, messages[0]["role"]) == ("1t", "system"))))
    assume(not (fault == "double" and (is_name or (is_argument and by_word))))
    options = {"victim": "" if by_word else place, "word": words[place] if by_word else ""}

    def encoded(fault):
        return supervised(GPT2, [read_chat(messages, "messages", options=options | {"fault": fault})], FAULTY)

    trained = "".join(answers_in(GPT2, encoded("none")))
    for its_place, word in words.items():
        assert trained.count(word) == (messages[int(its_place.rstrip("0123456789")[:-1])]["role"] == "assistant")
    with pytest.raises(RowError, match="the chat template") as raised:
        encoded(fault)
    assert raised.value.place == (0, 1)


def turns(body, prompt="<|im_start|>assistant\n", head="", messages="messages"):
    return (
        f"{head}{{% for m in {messages} %}}{body}<|im_end|>\n{{% endfor %}}"
        f"{{{{ {json.dumps(prompt)} if add_generation_prompt }}}}"
    )


HEADER = "<|im_start|>{{ m.role }}\n"
TWO_TURNS = [*exchange("one", "two"), *exchange("three", "four")]
LOOKUP = {
    "name": "look",
    "description": "Finds it.",
    "parameters": {"properties": {"what": {"description": "A thing"}}},
}
OTHER_LOOKUP = LOOKUP | {"name": "seek"}
CALLS = [{"name": "look", "arguments": {"what": "key", "depth": 7}}]
CALLING = [TWO_TURNS[0], {"role": "assistant", "content": "I will look", "tool_calls": CALLS}]
WITH_TEXT = HEADER + "{{ m.content }}{% for c in m.tool_calls or [] %} {{ c.function.name }} "


@pytest.mark.parametrize(
    ("template", "messages", "tools", "message"),
    [
        (turns("<|im_start|>assistant\n{{ m.content }}"), TWO_TURNS, None, "message 1 .* as the assistant's"),
        (
            turns("<|im_start|>{{ m.role if loop.last else 'user' }}\n{{ m.content }}"),
            TWO_TURNS,
            None,
            "message 2 .* as the user's",
        ),
        (turns(HEADER + "{{ m.content }}", messages="messages[-2:]"), TWO_TURNS, None, "leaves out .*message 1"),
        (turns(HEADER + "{{ m.content | e }}"), exchange("a < b", "c"), None, "changes or moves .*message 1"),
        (turns(HEADER + "{{ m.content.split('#')[-1] }}"), exchange("a", "b # c"), None, "changes or moves"),
        (turns(WITH_TEXT + "{{ c.function.arguments.what }}{% endfor %}"), CALLING, None, "the argument 7 of the call"),
        (
            turns(HEADER + "{{ m.tool_calls | tojson if m.tool_calls else m.content }}"),
            CALLING,
            None,
            "leaves out the text of message 2",
        ),
        (
            turns(HEADER + "{{ m.reasoning_content }}{{ m.content }}"),
            [TWO_TURNS[0], TWO_TURNS[1] | {"thinking": "hmm"}],
            None,
            "does not part the reasoning",
        ),
        (turns(HEADER + "{{ m.content }}", head="{{ tools[0] }}"), TWO_TURNS, [LOOKUP, OTHER_LOOKUP], "tool 'seek'"),
        (turns(HEADER + "{{ m.content }}", head="{{ tools }}{{ tools }}"), TWO_TURNS, [LOOKUP], "more than once"),
        (
            turns(HEADER + "{{ m.content }}", head="{{ tools[0].function.name }}"),
            TWO_TURNS,
            [LOOKUP],
            "the description of the tool 'look'",
        ),
    ],
)
def test_the_error_names_the_piece_and_what_became_of_it(template, messages, tools, message):
    with pytest.raises(RowError, match=f"{message}.* data.chat_template"):
        supervised(GPT2, [read_chat(messages, "messages", tools=tools)], template)


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "user", "Finds it.", "\\", '"', "'", "é", "<", "7"]), max_size=4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(TEXTS.map("".join), min_size=6, max_size=6), st.sampled_from([7, 2.5, True, None, [1, "x"], {}]))
def test_what_vendors_do_to_any_text_is_not_refused(texts, value):
    """They trim it, quote results and arguments, sort keys, and put system text where they like."""
    template = turns(
        HEADER + "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson(sort_keys=true) }}{% endfor %}",
        head="{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join('.') }}"
        "{{ tools | tojson(ensure_ascii=true) }}",
        messages="messages if m.role != 'system'",
    )
    call = {"name": "look", "arguments": {"what": texts[1], "depth": value}}
    roles = ("user", "assistant", "tool", "system", "user", "assistant")
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    messages[1]["tool_calls"] = [call]
    chat = read_chat(messages, "messages", tools=[LOOKUP])
    assert answers_in(GPT2, supervised(GPT2, [chat], template))[-1] == f"{texts[5].strip()}<|im_end|>"
