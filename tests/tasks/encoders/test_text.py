from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data import excerpts
from orchestrator.data.tally import Tally
from orchestrator.tasks.text import TextEncoder
from tests.data.helpers import GPT2
from tests.tasks.encoders.helpers import NO_LIMITS, through, tokenizer_of, tokens_of


def blocks_of(name, documents, length, tally=None):
    return through(TextEncoder(tokens_of(name), NO_LIMITS, length), documents, tally)


def ids_of(blocks):
    return [token for block in blocks for token in block["input_ids"]]


@pytest.mark.parametrize("name", [GPT2, "pieces"])
@given(documents=st.lists(st.text("ab \n猫😀‍", max_size=12), max_size=5), length=st.integers(2, 9))
def test_documents_are_joined_with_end_tokens_and_cut_into_blocks(name, documents, length):
    tokenizer, tally = tokenizer_of(name), Tally()
    kept = [document for document in documents if document.strip()]
    expected = [token for document in kept for token in [*tokenizer(document).input_ids, tokenizer.eos_token_id]]
    blocks = blocks_of(name, documents, length, tally)
    assert ids_of(blocks) == (expected[:-1] if len(expected) % length == 1 else expected)
    assert all(block["length"] == length for block in blocks[:-1])
    assert all(block["trained"] == [False] + [True] * block["weight"] for block in blocks)
    assert all(block["length"] == len(block["input_ids"]) == block["weight"] + 1 > 1 for block in blocks)
    assert sum(len(block["origins"]) for block in blocks) + tally.counts["empty"] == len(documents)


@pytest.mark.parametrize("name", [GPT2, "pieces"])
@pytest.mark.parametrize("line", ["a bab, ab 👩‍💻.\n", "吾輩は猫である。\n\n", "吾輩は、猫である。"])
def test_a_document_in_excerpts_gets_the_tokens_that_it_has_as_a_whole(name, line):
    document = line * 300
    with mock.patch.object(excerpts, "EXCERPT_CHARACTERS", 300):
        assert ids_of(blocks_of(name, [document], 100_000))[:-1] == tokenizer_of(name)(document).input_ids


@given(st.lists(st.sampled_from(["=" * 17, "a" * 23, " " * 9, "\n" * 7, "😀" * 5, "b"]), min_size=1, max_size=20))
def test_no_character_is_lost_or_doubled_where_a_cut_falls_inside_a_token(runs):
    document = "".join(runs) + "."
    with mock.patch.multiple(excerpts, EXCERPT_CHARACTERS=20, CONTEXT_CHARACTERS=6):
        assert tokenizer_of(GPT2).decode(ids_of(blocks_of(GPT2, [document], 100_000))[:-1]) == document
