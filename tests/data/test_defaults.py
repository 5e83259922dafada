"""What is cut, held out and named when the job says nothing about it."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator import DataError
from orchestrator.data.holdout import held_out_rows
from tests.data.helpers import FLAN, GPT2, SMOL, encoded, job_for, numbered, written
from tests.support.tiny import byte_tokenizer


def texts_of(result, name=None):
    return byte_tokenizer().batch_decode([example["input_ids"] for example in result.examples(name)])


@pytest.mark.parametrize("family", ["llama", "t5", "mamba"])
def test_nothing_is_cut_by_default(tiny_model, tmp_path, family):
    job = job_for(tiny_model(family), tmp_path, [{"prompt": "a" * 700, "completion": "b" * 700}])
    findings = orchestrator.check(job, quiet=True)
    assert (findings.truncated, findings.dropped, findings.trained_tokens) == (0, 0, 701)


def test_a_table_of_positions_is_the_default_limit_and_text_keeps_its_blocks(tiny_model, tmp_path):
    rows = [{"prompt": "a", "completion": "b" * length, "text": "c" * length} for length in (900, 1100)]
    result = encoded(job_for(tiny_model("gpt2"), tmp_path, rows))
    assert [len(example["input_ids"]) for example in result.examples()] == [902, 1024]
    assert "1 of 2 rows cut to the model's context" in result.notices
    assert len(encoded(job_for(tiny_model(), tmp_path, rows, "text")).examples()[0]["input_ids"]) == 512


@settings(derandomize=True)
@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=30), min_size=1, max_size=3), st.floats(0.01, 0.9))
def test_duplicates_stay_on_one_side_within_and_across_sources(sources, fraction):
    hashes = [np.array([*source, 100 + 2 * number, 101 + 2 * number]) for number, source in enumerate(sources)]
    held = held_out_rows(hashes, fraction, np.random.RandomState(0))
    evaluated, trained = ({*np.concatenate(hashes)[np.concatenate(held) == side]} for side in (True, False))
    assert evaluated and not evaluated & trained and not any(of_source.all() for of_source in held)


def test_a_fraction_of_duplicated_rows_has_its_size_and_loses_none(tiny_model, tmp_path):
    result = encoded(job_for(tiny_model(), tmp_path, numbered(50) + numbered(25) * 2, eval=0.2))
    train, held_out = texts_of(result), texts_of(result, "eval")
    assert (len(train), len(held_out)) == (80, 20) and not set(train) & set(held_out)
    with pytest.raises(DataError, match="all copies of one row"):
        encoded(job_for(tiny_model(), tmp_path, numbered(1) * 10, eval=0.2))


@pytest.mark.parametrize("block", [2, 7, 64])
def test_documents_that_repeat_are_held_out_whole(tiny_model, tmp_path, block):
    documents = [f"doc {number}." for number in range(700)] * 2 + ["the last one"]
    job = job_for(tiny_model(), tmp_path, [{"text": it} for it in documents], "text", eval=0.2, max_length=block)
    result = encoded(job)
    train, held_out = (
        "".join(texts_of(result, name)).removesuffix("<|end|>").split("<|end|>") for name in (None, "eval")
    )
    assert Counter(train + held_out) == Counter(documents) and not set(train) & set(held_out)
    assert len(held_out) == 280


def test_the_examples_that_are_also_trained_on_are_told_by_index(tiny_model, tmp_path):
    result = encoded(job_for(tiny_model(), tmp_path, numbered(3), eval=[*numbered(1, "x"), *numbered(5)[1:]]))
    assert result.data.also_trained == {"eval": (1, 2)} and "also trained on: 2 (" in result.notices
    train, test = ([{"text": text} for text in texts] for texts in (["seen!"], ["1234567", "seen!", "1234567"]))
    blocks = encoded(job_for(tiny_model(), tmp_path, train, "text", eval=test, max_length=4))
    assert blocks.data.also_trained == {"eval": (2, 3)}


def test_classes_that_look_like_slips_are_named_before_training(tiny_model, tmp_path):
    labels = ["refund"] * 50 + ["delivery"] * 9 + ["refnud", "Total", "N/A", "N/A", "refunds", "refunds"]
    rows = [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]
    notices = encoded(job_for(tiny_model(), tmp_path, rows, "classification")).notices
    assert "likely mistakes" in notices and "'delivery'" not in notices
    assert all(f"'{label}' (" in notices for label in ("refnud", "Total", "N/A", "refunds"))
    assert "'Total' (one row: data.train (list), row 61)" in notices and "perhaps 'refund'" in notices
    assert "mistakes" not in encoded(job_for(tiny_model(), tmp_path, rows[:59], "classification")).notices


@pytest.mark.parametrize(
    ("header", "row", "key", "template"),
    [
        ("sentence,label,label_text", "s{n},{k},k{k}", "text", "{sentence}"),
        ("sentence,label,topic", "s{n},{k},k{k}", "text", "{sentence}"),
        (
            "Unnamed: 0,ticket_id,Customer message,stars,category",
            "{n},t{n},s{n},{n},k{k}",
            "text",
            "{Customer message}",
        ),
        ("premise,hypothesis,label,explanation", "p{n},h{n},{k},e{n}", "text", "{premise}\n{hypothesis}"),
        ("tweet_id,airline_sentiment,text", "{n},k{k},s{n}", "label", "airline_sentiment"),
        ("utterance,label,topic", "s{n},{k},t{finer}", "text", "{utterance}"),
        ("question,A,B,answer", "q{n},a,b,A", "prompt", "Question: {question}\nA: {A}\nB: {B}\nAnswer:"),
        ("schema,question,answer", "s{n},q{n},a{n}", "prompt", "Schema: {schema}\nQuestion: {question}\nAnswer:"),
        ("ItemID,Sentiment,SentimentText", "{n},{k},s{n}", "text", "{SentimentText}"),
        ("title,text,author,label", "t{n},s{n},a{n},{k}", "text", "{title}\n{text}"),
        (
            "instruction,context,response,category",
            "i{n},c{n},r{n},k{k}",
            "prompt",
            "Context: {context}\nInstruction: {instruction}\nResponse:",
        ),
        ("question,passage,answer", "q{n},p{n},a{n}", "prompt", "Passage: {passage}\nQuestion: {question}\nAnswer:"),
    ],
)
def test_init_gives_the_model_its_context_and_never_the_label(tiny_model, tmp_path, header, row, key, template):
    lines = [header, *(row.format(n=number, k=number % 2, finer=number % 4) for number in range(12))]
    job = orchestrator.init(tiny_model(), written(tmp_path / "a.csv", "\n".join(lines)), to=tmp_path / "job.yaml")
    assert (getattr(job.data, key), job.data.max_length) == (template, None)


def test_init_does_not_leave_out_a_context_that_some_rows_lack(tiny_model, tmp_path):
    rows = [{"context": context, "question": "q", "answer": "a"} for context in ("c", None)]
    with pytest.raises(DataError, match="line 2: the column 'context' has no value"):
        orchestrator.init(tiny_model(), written(tmp_path / "a.jsonl", rows), to=tmp_path / "job.yaml")


def test_a_fraction_leaves_every_class_a_row_to_learn_from(tiny_model, tmp_path):
    rows = [{"text": f"row {number}", "label": number // 2} for number in range(60)]
    result = encoded(job_for(tiny_model(), tmp_path, rows, "classification", eval=0.6))
    assert len({example["label"] for example in result.examples()}) == 30
    assert len(result.examples()) + len(result.examples("eval")) == 60


@pytest.mark.parametrize(("model", "typed"), [(SMOL, "<|endoftext|>"), (FLAN, " <unk>")])
def test_an_unknown_token_that_is_typed_out_is_no_lost_text(tmp_path, model, typed):
    findings = orchestrator.check(job_for(model, tmp_path, [{"prompt": typed * 3, "completion": " a"}]), quiet=True)
    assert (findings.unknown_token_rate, findings.notices) == (0, [])


def test_text_that_the_tokenizer_does_not_know_is_named_however_little_it_is(tmp_path):
    rows = [{"prompt": "word " * 400 + "猫 <unk>", "completion": "a"}]
    assert "(1 in all), so that text, such as '猫', is lost" in encoded(job_for(FLAN, tmp_path, rows)).notices


def test_a_run_of_format_1_finds_the_examples_that_it_began_with(tmp_path):
    """Its rows have duplicates on both sides, bad answers and a token across the boundary, which are all mended now."""
    digest = "a2ec521cd3625ed2176c42a3b0e69f78c1ead9b3c7481cde27682525d6a03c5d"  # as release 146d7ea gives it
    rows = [
        {"prompt": f"Is {n % 6} odd? ", "completion": "yes" if n % 2 else "no", "label": n % 3 > 0} for n in range(12)
    ]
    job = job_for(GPT2, tmp_path, rows, eval=0.25)
    resumed = encoded(job, trained_on=digest)
    assert resumed.data.train.digest == digest and resumed.data.also_trained
    with pytest.raises(DataError, match="label: false"):
        encoded(job, trained_on="that of other data")
