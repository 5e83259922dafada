from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tasks.segments import token_segments
from tests.support.tiny import byte_tokenizer

TOKENIZER = byte_tokenizer()


def example_of(ids, trained):
    return {"input_ids": ids, "trained": trained, "length": len(ids)}


@given(st.lists(st.text("a é語", min_size=1), min_size=1, max_size=6))
def test_each_segment_is_its_own_text(texts):
    pieces = [TOKENIZER.encode(text) for text in texts]
    trained = [bool(number % 2) for number, piece in enumerate(pieces) for _ in piece]
    segments = token_segments(TOKENIZER, example_of([token for piece in pieces for token in piece], trained))
    assert [segment.text for segment in segments] == texts
    assert [segment.trained for segment in segments] == [flag for flag, _ in groupby(trained)]


def test_a_chat_of_many_turns_is_decoded_in_linear_work(monkeypatch):
    decode, decoded = TOKENIZER.decode, []
    monkeypatch.setattr(TOKENIZER, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options))
    token_segments(TOKENIZER, example_of([70] * 1000, [False, True] * 500))
    assert len(decoded) <= 3 * 1000
