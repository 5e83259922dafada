"""Rows of `classification`, `multiple_choice` and `dpo`, as people have them, and what is said of bad ones."""

import json

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedConfig

import orchestrator
from orchestrator import DataError, Job, JobError
from orchestrator.data.chats import Chat
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.records import Pair, Preference
from orchestrator.data.layouts.supervised import exchange
from orchestrator.data.rows import Row
from orchestrator.data.tally import Tally
from orchestrator.spec.task_kinds import TASK_KINDS
from orchestrator.tasks.classification.objective import ClassificationObjective
from orchestrator.tasks.definition import definition_of
from tests.data.helpers import written


@pytest.fixture
def checked(tiny_model, tmp_path):
    def check(task, rows, evaluation=None, family="llama", name="train.jsonl", **keys):
        data = {"train": rows if isinstance(rows, pandas.DataFrame) else written(tmp_path / name, rows), **keys}
        if evaluation:
            data["eval"] = written(tmp_path / "eval.jsonl", evaluation) if isinstance(evaluation, list) else evaluation
        job = Job(task=task, model={"path": tiny_model(family)}, data=data, output={"path": tmp_path / "run"})
        return orchestrator.check(job, quiet=True)

    return check


def labelled(*labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


def parts(findings):
    return [(segment.text, segment.trained) for segment in findings.shown_examples[0].segments]


@pytest.mark.parametrize(
    ("rows", "keys", "labels"),
    [
        (labelled("no", "yes", "no"), {}, {"no": 2, "yes": 1}),
        (labelled(10, 2, 2.0, "2", "-1"), {}, {"-1": 1, "2": 3, "10": 1}),
        (labelled(True, False), {}, {"false": 1, "true": 1}),
        (labelled(0, 1, 1), {"label_map": {1: "up", 0: "down"}}, {"up": 2, "down": 1}),
        (labelled("Up", "up", "down"), {"label_map": {"Up": "up"}}, {"down": 1, "up": 2}),
        (pandas.DataFrame({"text": ["a", "b"], "label": pandas.Categorical([1.0, 0.0])}), {}, {"0": 1, "1": 1}),
        ("Text;Label\r\na;1.0\r\nb;0\r\n", {"name": "train.csv"}, {"0": 1, "1": 1}),
    ],
)
def test_labels_are_found_and_ordered(checked, rows, keys, labels):
    assert list(checked("classification", rows, **keys).labels.items()) == list(labels.items())


@pytest.mark.parametrize(
    ("rows", "evaluation", "message"),
    [
        (labelled("a", "b"), labelled("a", "c"), r"eval.jsonl, line 2: the label 'c' is not one .*'a', 'b'.*label_map"),
        (labelled("a", "b"), labelled("B "), r"eval.jsonl, line 1: .*'B ' differs from .* 'b' only in case or spaces"),
        (labelled("a", "a"), labelled("b"), r"every training row has the label 'a' \(.*train.jsonl, line 1\)"),
        (labelled("a", "b", None), None, "line 3: the label in the column 'label' is missing"),
        (labelled("a", "b", " "), None, "line 3: the label in the column 'label' is missing"),
        (
            labelled("a b", "c", "A  b"),
            None,
            r"'a b' \(.*line 1\) and 'A  b' \(.*line 3\) differ only in case.*label_map",
        ),
        (labelled(0.25, 1), None, "line 1: the label 0.25 is no whole number"),
        (labelled(["a", "b"]), None, "line 1: .* exactly one label"),
        (labelled(*map(str, range(5001))), None, "more than 5,000 labels"),
        ([{"text": "a", "category": "b"}], None, "no column 'label', which data.label needs"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_labels_are_named_with_their_rows(checked, rows, evaluation, message):
    with pytest.raises(DataError, match=message):
        checked("classification", rows, evaluation)


def test_a_label_that_is_only_held_out_gets_a_warning(checked):
    findings = checked("classification", labelled(*"abcdefgh"), 0.25)
    assert any("No training row has the labels" in notice.message and notice.warning for notice in findings.notices)


def test_a_long_text_keeps_the_token_that_the_head_reads(checked):
    findings = checked("classification", labelled("a", "b"), family="t5", max_length=3)
    assert parts(findings) == [("ro<|end|> ", False), ("a", True)] and findings.truncated == 2


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_scores_of_classes_follow_their_definitions(outcomes):
    config = PreTrainedConfig(id2label=dict(enumerate("abcd")), pad_token_id=0)
    scores, f1 = ClassificationObjective(config).scores(np.array(outcomes, dtype=float)), []
    for label in {number for outcome in outcomes for number in outcome}:
        hits, (rows, picks) = (
            outcomes.count((label, label)),
            (side.count(label) for side in zip(*outcomes, strict=True)),
        )
        precision, recall = hits / picks if picks else 0, hits / rows if rows else 0
        f1.append(2 * precision * recall / (precision + recall) if hits else 0)
        expected = {"precision": precision, "recall": recall, "f1": f1[-1], "rows": rows}
        assert scores["classes"]["abcd"[label]] == pytest.approx(expected)
    assert scores["macro_f1"] == pytest.approx(np.mean(f1))
    assert all(scores["confusion"]["abcd"[a]]["abcd"[b]] == outcomes.count((a, b)) for a, b in outcomes)


def record(task, cells, **keys):
    return Layouts(definition_of(TASK_KINDS[task]).layout, keys).records([Row((0, 1), cells, 0)], Tally())[0]


@pytest.mark.parametrize(
    ("cells", "keys", "choices", "label"),
    [
        ({"label": 1}, {"choices": ["Yes", "No"]}, ["Yes", "No"], 1),
        ({"label": "no "}, {"choices": ["Yes", "No"]}, ["Yes", "No"], 1),
        ({"label": True}, {"choices": ["False", "True"]}, ["False", "True"], 1),
        ({"label": "1", "a": "x", "b": "y"}, {"choices": ["{a}!", "{b}"]}, ["x!", "y"], 1),
        ({"label": "prompt"}, {"choices": ["label", "prompt"]}, ["label", "prompt"], 1),
        ({"label": "B", "choices": '["x", "y"]'}, {"label_map": {"B": 1}}, ["x", "y"], 1),
        ({"label": "e", "choices": {"text": ["x", "y"]}}, {"label_map": {"e": "x"}}, ["x", "y"], 0),
        ({"label": 0, "options": [1, 0]}, {"choices": "options"}, ["1", "0"], 0),
    ],
)
def test_choices_and_their_labels(cells, keys, choices, label):
    assert record("multiple_choice", {"prompt": "Q", **cells}, **keys) == ("Q", choices, label)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            {"label": 2},
            r"line 1: the label '2' is none of the choices \('a', 'b'\), nor an index from 0 to 1.*label_map",
        ),
        ({"label": "entailment"}, "line 1: the label 'entailment' is none of the choices"),
        ({"label": "1", "choices": ["1", "2"]}, "line 1: the label 1 could be the choice '1' or the index of '2'"),
        ({"choices": ["a"]}, "line 1: the choices are"),
        ({"choices": "a, b"}, "line 1: the column 'choices' holds 'a, b', which is not valid JSON"),
    ],
)
def test_bad_choices_are_named_with_their_rows(checked, cells, message):
    with pytest.raises(DataError, match=message):
        checked("multiple_choice", [{"prompt": "Q", "choices": ["a", "b"], "label": 0, **cells}])


def test_a_long_prompt_loses_its_start_and_all_choices_stay_whole(checked):
    findings = checked("multiple_choice", [{"prompt": "0123456789", "choices": ["a", "bcd"], "label": 1}], max_length=8)
    assert parts(findings) == [
        ("789", False),
        ("\nwrong: ", False),
        (" a<|end|>", True),
        ("\nright: ", False),
        (" bcd<|end|>", True),
    ]
    assert (findings.truncated, findings.tokens, findings.trained_tokens) == (1, 14, 8)


ASKED, GOOD = exchange("Q", "good")
BAD = exchange("Q", "bad")[1]


@pytest.mark.parametrize(
    "cells",
    [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {"prompt": json.dumps([ASKED]), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
        {"messages": [ASKED], "chosen": "good", "rejected": "bad"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
    ids=["TRL", "implicit", "repeated prompt", "JSON text", "messages", "ShareGPT", "OpenAI"],
)
def test_layouts_of_preferences_give_the_same_chats(cells):
    assert record("dpo", cells) == (Chat([ASKED, GOOD], [1]), Chat([ASKED, BAD], [1]))


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        ({"prompt": "Q:", "chosen": " good", "rejected": " gone"}, {}),
        ({"chosen": "Q: good", "rejected": "Q: gone"}, {}),
        ({"q": "Q", "a": "good", "b": "gone"}, {"prompt": "{q}:", "chosen": " {a}", "rejected": " {b}"}),
    ],
)
def test_layouts_of_preferences_give_the_same_texts(cells, keys):
    assert record("dpo", cells, **keys) == Preference(Pair("Q:", " good"), Pair("Q:", " gone"))


def test_only_the_last_turn_of_a_preference_is_scored_and_equal_answers_get_a_warning(checked):
    rows = [{"prompt": [ASKED, GOOD, ASKED], "chosen": [GOOD], "rejected": [other]} for other in (BAD, GOOD)]
    findings = checked("dpo", rows, chat_template="plain")
    assert [text.strip() for text, trained in parts(findings) if trained] == ["good<|end|>", "bad<|end|>"]
    assert any("1 of 2 rows with two answers that are the same" in notice.message for notice in findings.notices)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": "clasification"}, "Did you mean 'classification'"),
        ({"task.beta": 0.1}, "beta does not apply to the sft task"),
        ({"data.choices": ["a", "b"]}, "data.choices does not apply to the sft task"),
        ({"data.choices": [True, False]}, "in quotes"),
        ({"train.optimizer": {"type": "adafactor", "eps": 1e-3}}, "Adafactor has no eps"),
        ({"train.early_stopping": 2}, "set output.eval_every"),
        ({"output.best_by": "accuracy"}, "the sft task has no metric 'accuracy'"),
        ({"output.best_by": "exact_match"}, "output.eval_generate"),
        ({"task": "dpo", "model.config": {"attention_dropout": 0.1}}, "dpo trains without the model's dropout"),
    ],
)
def test_keys_without_an_effect_are_refused(tiny_job, keys, message):
    with pytest.raises(JobError, match=message):
        orchestrator.check(tiny_job(keys), quiet=True)
