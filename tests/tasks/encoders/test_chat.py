import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import JobError
from orchestrator.data.chats import read_chat
from orchestrator.data.layouts.supervised import exchange
from orchestrator.data.rows import RowError
from orchestrator.data.tally import Tally
from orchestrator.tasks.encoders.chat.rendering import Renderer
from tests.data.helpers import GPT2
from tests.tasks.encoders.helpers import answers_in, supervised, tokenizer_of, turns_in
from tests.tasks.encoders.templates import TEMPLATES

# Words that the templates use too, so that searching for an answer or a marker would go wrong.
WORDS = st.sampled_from(["a", "b", " ", "\n", "assistant:\n", "[/INST]", "user", "😀", "猫", "<|im_end|>", "###"])
TEXTS = st.lists(WORDS, max_size=4).map(lambda words: "a" + "".join(words))
CALL = {"function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
TOOL_USE = [
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "minus ten"},
    {"role": "assistant", "content": "Yes."},
]
BARE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
LATE = "{{ (messages | length - 1) // 150 }}" + BARE  # rewrites a chat only once it is long


def chat_of(*messages, **keys):
    return read_chat(list(messages), "messages", **keys)


@pytest.mark.parametrize("name", [GPT2, "pieces"])
@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=20)
@given(exchanges=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), system=st.sampled_from(["", "Be brief."]))
def test_exactly_the_answers_are_trained_after_the_prompts_of_inference(name, template, exchanges, system):
    """Holds with no generation markers, with a start token in the template, and when earlier turns are rewritten."""
    chat = chat_of(*(message for pair in exchanges for message in exchange(*pair)), system=system)
    turns = turns_in(name, supervised(name, [chat], TEMPLATES[template].text))
    tokenizer = tokenizer_of(name)
    assert [text for _, text in turns] == [
        TEMPLATES[template].answer.format(answer, eos=tokenizer.eos_token) for _, answer in exchanges
    ]
    if template != "unprompted":
        for (prompt, _), index in zip(turns, chat.trained, strict=True):
            assert prompt == tokenizer.apply_chat_template(chat.messages[:index], add_generation_prompt=True).input_ids


@pytest.mark.parametrize(("template", "examples"), [("headers", 1), ("trailer", 1), ("rewriting", 2)])
def test_a_chat_is_split_only_where_the_template_rewrites_it(template, examples):
    tally = Tally()
    assert len(supervised(GPT2, [chat_of(*exchange("a", "b") * 2)], TEMPLATES[template].text, tally)) == examples
    assert tally.counts["split_chat"] == examples - 1


def test_reasoning_that_later_turns_drop_is_learned_in_its_own_turn():
    first = {"role": "assistant", "content": "b", "reasoning_content": "hmm"}
    chat = chat_of({"role": "user", "content": "a"}, first, *exchange("c", "d"))
    examples = supervised(GPT2, [chat], TEMPLATES["rewriting"].text)
    assert answers_in(GPT2, examples) == ["think hmm|b<|endoftext|>", "think |d<|endoftext|>"]
    assert "hmm" not in tokenizer_of(GPT2).decode(examples[1]["input_ids"])


@pytest.mark.parametrize(("template", "end"), [("chatml", "<|im_end|>"), ("plain", "<|endoftext|>")])
def test_tool_calls_are_trained_and_tool_results_are_not(template, end):
    (example,) = supervised(GPT2, [chat_of(*TOOL_USE, tools=[{"name": "weather"}])], template)
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'
    assert answers_in(GPT2, [example]) == [f"{call}\n{call}{end}", f"Yes.{end}"]
    assert "minus ten" in tokenizer_of(GPT2).decode(example["input_ids"])


def test_turns_without_a_prompt_or_without_an_answer_are_counted():
    question, answer = exchange("a", "b")
    tally, chats = Tally(), [chat_of(answer, question, answer, question), chat_of(question), chat_of()]
    assert answers_in(GPT2, supervised(GPT2, chats, "plain", tally)) == ["b<|endoftext|>"]
    assert tally.places == {"opening_turn": [(0, 1)], "closing_turns": [(0, 1)], "no_answer": [(0, 2), (0, 3)]}


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        (BARE, chat_of(*exchange("a", "b"), tools=[{"name": "weather"}]), "leaves out the tool 'weather'"),
        ("{{ messages[0].content }}", chat_of(*exchange("a", "b")), "leaves out the text of message 2"),
        (BARE + "{{ 'Bot:' if add_generation_prompt }}", chat_of(*exchange("a", "b")), "than it is asked to continue"),
        ("{{ messages.__class__.__mro__ }}", chat_of(*exchange("a", "b")), "unsafe"),
        (BARE, chat_of(*TOOL_USE), "leaves out the call of 'weather'"),
        (
            BARE.replace("messages", "messages if message.role != 'system'"),
            chat_of(*TOOL_USE, system="s"),
            "out system",
        ),
        (BARE.replace(".content", ".content[:7]"), chat_of(*exchange("a", "far too long")), "text of message 2"),
        ("{{ raise_exception('No tools') if tools }}" + BARE, chat_of(*TOOL_USE, tools=[{"name": "f"}]), "No tools"),
    ],
)
def test_a_template_that_would_lose_part_of_a_chat_is_refused(template, chat, message):
    with pytest.raises(RowError, match=message) as raised:
        supervised(GPT2, [chat], template)
    assert raised.value.place == (0, 1)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template.*plain"),
        ("{% for message in %}", "fails on its line 1"),
    ],
)
def test_a_template_that_no_row_could_mend_is_refused(template, message):
    with pytest.raises(JobError, match=message):
        supervised(GPT2, [chat_of(*exchange("a", "b"))], template)


def test_a_date_in_the_template_does_not_change_the_examples_from_day_to_day():
    (example,) = supervised(GPT2, [chat_of(*exchange("a", "b"))], '{{ strftime_now("%d %b %Y") }}' + BARE)
    assert tokenizer_of(GPT2).decode(example["input_ids"]).startswith(f"{datetime.date(2025, 1, 1):%d %b %Y}a")


def test_turns_far_past_max_length_are_not_rendered(monkeypatch):
    render, lengths = Renderer.render, []

    def counting(self, messages, *arguments, **options):
        lengths.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Renderer, "render", counting)
    tally = Tally()
    long = supervised(GPT2, [chat_of(*exchange("a", "b") * 5000)], "plain", tally, max_length=300)
    assert max(lengths) < 100 and tally.counts["truncated"] == 1
    (short,) = supervised(GPT2, [chat_of(*exchange("a", "b") * 31)], "plain", max_length=300)
    assert long[0]["input_ids"] == short["input_ids"]


@pytest.mark.parametrize("template", ["plain", LATE], ids=["steady", "changing late"])
def test_a_long_chat_is_rendered_in_linear_time_unless_the_template_rewrites_it(monkeypatch, template):
    render, lengths = Renderer.render, []

    def counting(self, messages, *arguments, **options):
        lengths.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Renderer, "render", counting)
    count = 1000 if template == "plain" else 80
    messages = [message for number in range(count) for message in exchange(f"q{number}", f"a{number}")]
    messages[101]["weight"] = 0
    examples = supervised(GPT2, [chat_of(*messages)], template)
    assert answers_in(GPT2, examples) == [f"a{number}<|endoftext|>" for number in range(count) if number != 50]
    assert len(examples) == (1 if template == "plain" else 2)
    assert template != "plain" or sum(lengths) < 30 * len(messages)
