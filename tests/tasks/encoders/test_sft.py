import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.chats import read_chat
from orchestrator.data.layouts.records import Pair
from orchestrator.data.layouts.supervised import exchange
from orchestrator.data.rows import RowError
from orchestrator.data.tally import Tally
from orchestrator.tasks.encoders.supervised import PairedEncoder
from tests.data.helpers import FLAN, GPT2
from tests.tasks.encoders.helpers import answers_in, supervised, tokenizer_of, turns_in

TEXTS = st.text("ab \n:😀猫", max_size=8)


@pytest.mark.parametrize("name", [GPT2, "pieces"])
@given(prompt=TEXTS, completion=TEXTS, max_length=st.integers(1, 30))
def test_examples_keep_their_form_for_any_pair_and_length(name, prompt, completion, max_length):
    tokenizer, tally = tokenizer_of(name), Tally()
    examples = supervised(name, [Pair(prompt, completion)], tally=tally, max_length=max_length)
    ids = [*tokenizer(prompt + completion).input_ids, tokenizer.eos_token_id]
    if tally.counts["split_token"]:
        ids = supervised(name, [Pair(prompt, completion)])[0]["input_ids"]
    assert len(examples) + tally.counts["no_room"] + tally.counts["no_answer"] == 1
    for example in examples:
        trained = example["trained"]
        assert example["input_ids"] == ids[:max_length]
        assert trained == sorted(trained) and not trained[0] and trained[-1]
        assert (example["length"], example["target_length"], example["weight"]) == (len(trained), 0, sum(trained))
        assert tally.counts["truncated"] == (len(ids) > max_length)
        if prompt and len(ids) <= max_length:
            assert turns_in(name, examples) == [(tokenizer(prompt).input_ids, completion + tokenizer.eos_token)]


def test_the_end_token_is_trained_although_it_is_the_pad_token_and_occurs_in_the_prompt():
    assert tokenizer_of(GPT2).pad_token_id == 50256
    (example,) = supervised(GPT2, [Pair("a<|endoftext|>b", " c")])
    assert example["input_ids"][1::3] == [50256, 50256]
    assert example["trained"] == [False, False, False, True, True]


@pytest.mark.parametrize("pair", [Pair("a", " b"), Pair("<s> a", " b</s>")])
def test_start_and_end_tokens_come_once_even_if_the_text_has_them(pair):
    (example,) = supervised("pieces", [pair])
    assert tokenizer_of("pieces").convert_ids_to_tokens(example["input_ids"]) == ["<s>", "▁a", "▁b", "</s>"]


def test_an_answer_that_tokenizes_differently_alone_or_also_occurs_in_the_prompt_is_found():
    tokenizer = tokenizer_of("pieces")
    ((prompt, answer),) = turns_in("pieces", supervised("pieces", [Pair("ab\nab\n", "ab")]))
    assert tokenizer.tokenize("ab") == ["▁ab"] and answer == "ab</s>"
    assert prompt == tokenizer("ab\nab\n").input_ids


def test_a_prompt_that_ends_in_a_space_keeps_its_tokens_and_is_reported():
    tally = Tally()
    assert answers_in(GPT2, supervised(GPT2, [Pair("Answer: ", "yes")], tally=tally)) == ["yes<|endoftext|>"]
    assert tally.places == {"split_token": [(0, 1)]}


@pytest.mark.parametrize(
    ("overlong", "lengths", "places"),
    [
        ("truncate", [3, 4], {"truncated": [(0, 2)], "no_room": [(0, 3)]}),
        ("drop", [3], {"overlong": [(0, 2), (0, 3)]}),
    ],
)
def test_every_row_that_loses_tokens_is_counted(overlong, lengths, places):
    tally, pairs = Tally(), [Pair("a", " b"), Pair("a", " b" * 9), Pair(" a" * 4, " b")]
    examples = supervised(GPT2, pairs, tally=tally, max_length=4, overlong=overlong)
    assert [example["length"] for example in examples] == lengths
    assert (tally.places, tally.lengths) == (places, {3: 1, 11: 1, 6: 1})


def test_overlong_can_be_an_error():
    with pytest.raises(RowError, match="has 11 tokens") as raised:
        supervised(GPT2, [Pair("a", " b"), Pair("a", " b" * 9)], max_length=4, overlong="error")
    assert raised.value.place == (0, 2)


def test_a_chat_template_that_is_asked_for_also_frames_pairs():
    (example,) = supervised(GPT2, [Pair("a", "b")], "plain", chat_template="plain")
    assert tokenizer_of(GPT2).decode(example["input_ids"]) == "User:\na\n\nAssistant:\nb<|endoftext|>"


def test_text_that_is_not_what_it_looks_like_is_reported():
    tally = Tally()
    supervised(GPT2, [Pair("café", " "), Pair("cafe\u0301", " b"), Pair("a\x1b[0m", " b")], tally=tally)
    assert tally.places == {"empty_answer": [(0, 1)], "decomposed": [(0, 2)], "invisible": [(0, 3)]}
    with pytest.raises(RowError, match="half of an emoji"):
        supervised(GPT2, [Pair("a", "\ud83d")])


@pytest.mark.parametrize("max_length", [4, 100])
def test_each_side_of_an_encoder_decoder_example_is_what_the_tokenizer_gives(max_length):
    tokenizer, pair = tokenizer_of(FLAN), Pair("Translate to German: Good morning", "Guten Morgen, liebe Leute")
    (example,) = supervised(FLAN, [pair], kind=PairedEncoder, max_length=max_length)
    assert example["input_ids"] == tokenizer(pair.prompt, truncation=True, max_length=max_length).input_ids
    assert example["target_ids"] == tokenizer(text_target=pair.completion).input_ids[:max_length]
    assert example["length"] == len(example["input_ids"])
    assert example["target_length"] == example["weight"] == len(example["target_ids"])


def test_an_encoder_decoder_gets_one_example_for_each_turn_and_never_an_empty_source():
    chat = read_chat(exchange("one", "two") + exchange("three", "four"), "messages")
    examples = supervised(FLAN, [chat], "plain", kind=PairedEncoder)
    assert [tokenizer_of(FLAN).decode(example["target_ids"]) for example in examples] == ["two</s>", "four</s>"]
    assert supervised(GPT2, [Pair("", "a")], kind=PairedEncoder)[0]["input_ids"] == [50256]
