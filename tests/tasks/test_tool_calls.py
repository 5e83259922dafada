"""Calls are read in the notation of the chat template, and scored against the expected ones."""

import pytest

from orchestrator.data.chats import read_chat
from orchestrator.data.rows import RowError
from orchestrator.spec.events import Sample
from orchestrator.tasks.companions import answer_text
from orchestrator.tasks.encoders.chat import ChatFormat
from orchestrator.tasks.encoders.chat.templates import jinja_text
from orchestrator.tasks.tool_calls import call_scores, notation_of
from tests.support.vendor_templates import SAMPLES, template_files, tokenizer_for

TIDES = ("tide_table", {"harbour": "Tromsø (north), {quay} 2", "days": 3})
OTHER = ("tide_table", {"harbour": "Bergen", "days": 1})


class Writer:
    def __init__(self, template):
        self.tokenizer = tokenizer_for(template)
        self._format = ChatFormat(self.tokenizer)
        self._stops = [*self._format.stop_ids, self.tokenizer.eos_token_id]
        self.notation = notation_of(self.tokenizer, self._stops)

    def answer(self, *calls):
        listed = [
            {"id": f"abcdefgh{number}", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
        turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "", "tool_calls": listed}]
        chat = read_chat(turns, "messages", tools=SAMPLES["tools"].tools)
        (passage,) = self._format.rendered(chat, lambda _: False).passages
        return answer_text(self.tokenizer, self.tokenizer.encode(passage.text[passage.spans[0][0] :]), self._stops)

    def scores(self, answer, expected):
        return tuple(call_scores(self.notation, [Sample(prompt="", expected=expected, answer=answer)]).values())


def faults_of(writer):
    expected = writer.answer(TIDES)
    name, arguments = TIDES
    cases = {
        "the same": (expected, (1, 1, 1)),
        "in another order": (writer.answer((name, dict(reversed(arguments.items())))), (1, 1, 1)),
        "another value": (writer.answer((name, arguments | {"harbour": "Tromsø (north), {quay} 3"})), (1, 1, 0)),
        "an argument less": (writer.answer((name, {"harbour": arguments["harbour"]})), (1, 1, 0)),
        "another function": (expected.replace(name, "moon.phase"), (1, 0, 0)),
        "cut off": (expected[: expected.index("Troms")], (0, 0, 0)),
        "no call": ("The tide_table says noon.", (0, 0, 0)),
    }
    faults = [case for case, (answer, wanted) in cases.items() if writer.scores(answer, expected) != wanted]
    try:
        both, swapped = writer.answer(TIDES, OTHER), writer.answer(OTHER, TIDES)
    except RowError:  # the template has room for one call
        return faults
    return faults + ["two calls"] * (
        (writer.scores(swapped, both), writer.scores(expected, both)) != ((1,) * 3, (1, 0, 0))
    )


@pytest.mark.parametrize("name", ["chatml", "plain"])
def test_our_own_templates(name):
    assert faults_of(Writer(jinja_text(name))) == []


def test_every_vendors_template_that_writes_calls():
    faults = {}
    for file in template_files() or pytest.skip("TRL, which has the templates, is not installed"):
        writer = Writer(file.read_text("utf-8"))
        try:
            writer.answer(TIDES)
        except RowError:
            continue
        faults[file.stem] = faults_of(writer) if writer.notation else ["no notation"]
    assert len(faults) > 10
    assert {name: found for name, found in faults.items() if found} == {}


def test_only_samples_that_expect_calls_are_scored():
    writer = Writer(jinja_text("chatml"))
    call = writer.answer(TIDES)
    pairs = [(call, call), (call, "No."), ("Noon.", "Noon."), (call, call.replace("3", "3.0"))]
    samples = [Sample(prompt="", expected=expected, answer=answer) for expected, answer in pairs]
    assert list(call_scores(writer.notation, samples).values()) == pytest.approx([2 / 3] * 3)
    assert call_scores(writer.notation, samples[2:3]) == {}
