"""Batching keeps examples together that begin alike, and counts the tokens that are really computed."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import Plan
from orchestrator.data.batches import computed_tokens, most_micro_batches, split_batch
from orchestrator.data.examples import SEQUENCES, Sizes, sequences_of
from orchestrator.data.prefix_tree import PrefixTree
from tests.support.trees import trees


def sizes_of(examples):
    length = np.array([len(example["input_ids"]) for example in examples])
    return Sizes(length, 0 * length, length - 1, example_at=examples.__getitem__)


def sharing(**keys):
    return Plan(**{"micro_batch": 99, "micro_batch_tokens": 9999, **keys}, packing=True, share_prefixes=True)


def prefixes_of(sequences):
    return [tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))]


def example(*parts):
    """Each part is a token and how often it comes."""
    return {"input_ids": np.concatenate([np.full(count, token) for token, count in parts])}


@given(trees(most=12))
def test_two_tokens_have_one_place_exactly_if_their_prefixes_are_equal(examples):
    sequences = [example["input_ids"] for example in examples]
    prefixes, places = prefixes_of(sequences), PrefixTree.of(sequences).places.tolist()
    assert len(set(prefixes)) == len(set(zip(prefixes, places, strict=True)))
    assert set(places) == set(range(len(set(prefixes))))


@given(trees(most=30), st.integers(1, 4), st.integers(1, 9), st.integers(0, 60), st.booleans())
def test_a_split_is_complete_even_and_within_the_plan(examples, workers, rows, spare, in_pairs):
    if in_pairs:
        pairs = [[one["input_ids"], other["input_ids"]] for one, other in zip(examples, examples[::-1], strict=True)]
        examples = [{"input_ids": np.concatenate(pair), SEQUENCES: np.array([*map(len, pair)])} for pair in pairs]
    sizes, indices = sizes_of(examples), list(range(len(examples)))
    plan = sharing(workers=workers, micro_batch=rows, micro_batch_tokens=int(sizes.length.max()) + spare)
    shares = split_batch(indices, sizes, plan)
    batches = [batch for share in shares for batch in share]
    assert sorted(index for batch in batches if not batch.filler for index in batch.indices) == indices
    assert [len(share) for share in shares] == [len(shares[0])] * workers
    assert len(shares[0]) <= most_micro_batches(len(indices), sizes, plan)
    for batch in batches:
        nodes = len(set(prefixes_of([ids for index in batch.indices for ids in sequences_of(examples[index])])))
        counted = computed_tokens(batch.indices, sizes, plan)
        assert len(batch.indices) <= rows and nodes <= counted <= plan.micro_batch_tokens
        assert in_pairs or nodes == counted


def test_each_prompt_goes_to_as_few_ranks_and_micro_batches_as_can_be():
    examples = [example((number % 2, 100), (2 + number, 10)) for number in range(16)]
    sizes = sizes_of(examples)
    for plan in (
        sharing(workers=2),
        sharing(workers=4),
        sharing(micro_batch_tokens=140),
        sharing(micro_batch_tokens=190),
    ):
        batches = [batch.indices for share in split_batch(range(16), sizes, plan) for batch in share]
        assert all(len({index % 2 for index in indices}) == 1 for indices in batches)
        assert len(batches) in (2, 4)


def test_ranks_are_balanced_by_what_they_compute():
    """By their own tokens, the pair with the long prompt would be the heaviest, and be torn apart."""
    pairs = [(300, 1), (10, 150), (10, 100), (200, 1)]
    examples = [example((pair, shared), (9 + n, own)) for pair, (shared, own) in enumerate(pairs) for n in (0, 1)]
    sizes, plan = sizes_of(examples), sharing(workers=2)
    work = [computed_tokens(batch.indices, sizes, plan) for (batch,) in split_batch(range(8), sizes, plan)]
    assert work == [512, 512]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(0, 200))
def test_the_hardest_tree_fills_its_budget(lengths, nodes):
    places = PrefixTree.made_up(np.array(lengths), nodes).places
    assert set(places) == set(range(np.clip(nodes, max(lengths), sum(lengths))))
