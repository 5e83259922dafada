"""Numbers, lists of labels and verdicts are read as people write them, or refused with the cause."""

import decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.judged import judged
from orchestrator.data.layouts.multi_labelled import multi_labelled_text
from orchestrator.data.layouts.records import LayoutRules, Pair
from orchestrator.data.layouts.scored import scored_text
from orchestrator.data.numbers import number_in
from orchestrator.data.rows import Row, RowError
from orchestrator.data.tally import Tally

ASKED = {"role": "user", "content": "Why?"}
ANSWERED = {"role": "assistant", "content": "Because."}


def read(layout, cells, **keys):
    (record,) = Layouts(LayoutRules("any", layout), keys, True).records([Row((0, 1), cells, 0)], Tally())
    return record


@pytest.mark.parametrize(
    ("written", "number"),
    {
        **{
            " 3.5 ": 3.5,
            "3,5": 3.5,
            "0,125": 0.125,
            "-.5": -0.5,
            "\u22122": -2,
            "+4": 4,
            "1e-3": 0.001,
            "1,5E+3": 1500,
        },
        **{"1,234.5": 1234.5, "1.234,5": 1234.5, "1,234,567": 1234567, "1\u202f234,5": 1234.5, "1'234": 1234},
        **{"$12": 12, "-$1,200.00": -1200, "12,50 €": 12.5, "45%": 45, True: 1, decimal.Decimal("2.25"): 2.25},
    }.items(),
)
def test_numbers(written, number):
    assert number_in(written, "price") == number


def test_full_width_digits():
    assert number_in("\uff14\uff0e\uff15", "price") == 4.5


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("1,234", "could be 1234 or 1.234"),
        *((missing, "is missing") for missing in (None, " ", float("nan"))),
        *((text, "no finite number") for text in ("nan", "inf", "4/5", "1-2", "1,2,3", "1_0", 10**400, [1, 2], "--1")),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_no_number(written, cause):
    with pytest.raises(RowError, match=cause):
        number_in(written, "price")


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_with_cents_is_the_same_in_every_locale(cents, separators):
    written = f"{cents / 100:,.2f}".translate(str.maketrans(",.", separators))
    assert number_in(written, "price") == cents / 100


def test_words_get_their_numbers_from_the_label_map():
    assert read(scored_text, {"text": "a", "rating": "poor"}, label_map={"poor": -0.5}).score == -0.5
    with pytest.raises(RowError, match=r"data\.label_map"):
        read(scored_text, {"text": "a", "rating": "poor"})


@pytest.mark.parametrize(
    "cell",
    [
        ["art", "sci fi", "art"],
        *("art, sci fi", "art;sci fi;", "art | sci fi", '["art", "sci fi"]', "['art', 'sci fi']", "['art' 'sci fi']"),
        *("[art, sci fi]", "{'art', 'sci fi'}", '{"art": 1, "law": 0, "sci fi": true}'),
        {"art": True, "law": False, "sci fi": 1},
    ],
    ids=str,
)
def test_lists_of_labels(cell):
    assert read(multi_labelled_text, {"text": "a", "labels": cell}).labels == ["art", "sci fi"]


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        *((cell, ["0", "2"]) for cell in ([1, 0, 1], [0, 2], "0,2", "[1. 0. 1.]", "[0 2]", [True, False, True])),
        *((cell, []) for cell in (None, "", [], "[]", [0, 0])),
        ([0.0, 1.0], ["1"]),
        ([0, 1], ["0", "1"]),
        (3.0, ["3"]),
    ],
    ids=str,
)
def test_indices_and_marks(cell, labels):
    assert read(multi_labelled_text, {"text": "a", "labels": cell}).labels == labels


def test_a_column_for_each_label():
    cells = {"text": "a", "toxic": "1", "rude": "", "spam": "x", "long": False}
    assert read(multi_labelled_text, cells, label=["toxic", "rude", "spam", "long"]).labels == ["toxic", "spam"]
    with pytest.raises(RowError, match="multi_label"):
        read(scored_text, cells, label=["toxic", "rude"])


def test_a_long_list_that_is_nearly_well_formed_is_refused():
    with pytest.raises(RowError, match="not valid JSON"):
        read(multi_labelled_text, {"text": "a", "labels": "[" + "'art' " * 200 + "law]"})


def test_two_separators_in_a_cell_are_refused():
    with pytest.raises(RowError, match="JSON list"):
        read(multi_labelled_text, {"text": "a", "labels": "arts, crafts|music"})


@pytest.mark.parametrize(
    "cells",
    [
        {"prompt": [ASKED], "completion": [ANSWERED], "label": False},
        {"prompt": "Why?", "completion": [ASKED, ANSWERED], "label": "FALSE"},
        {"completion": [ASKED, ANSWERED], "label": 0},
        {"messages": [ASKED, ANSWERED], "label": "bad"},
        {"messages": [ASKED], "completion": "Because.", "label": -1},
        {"instruction": "Why?", "completion": "Because.", "label": "undesirable"},
        {"instruction": "Why?", "input": "", "output": "Because.", "kto_tag": False},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}], "kto_tag": 0.0},
    ],
    ids=lambda cells: "-".join(cells),
)
def test_the_layouts_of_judged_answers(cells):
    (chat,), are_good = read(judged, cells)
    assert (chat.messages, chat.trained, are_good) == ([ASKED, ANSWERED], [1], (False,))


def test_a_completion_without_a_prompt_is_refused():
    with pytest.raises(RowError, match="has no prompt"):
        read(judged, {"completion": "Because.", "label": True})


def test_only_a_chats_last_answer_is_judged():
    assert read(judged, {"messages": [ASKED, ANSWERED] * 2, "label": True}).answers[0].trained == [3]


def test_a_pair_gives_a_good_and_a_bad_answer():
    record = read(judged, {"prompt": "a", "chosen": "b", "rejected": "c"})
    assert record == ((Pair("a", "b"), Pair("a", "c")), (True, False))


def test_a_verdict_in_other_words_needs_the_label_map():
    cells = {"question": "a", "completion": "b", "vote": "up"}
    assert read(judged, cells, label="vote", label_map={"up": "true"}) == ((Pair("a", "b"),), (True,))
    with pytest.raises(RowError, match="neither good nor bad"):
        read(judged, cells, label="vote")
