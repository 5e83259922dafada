"""Our all-gather and reduce-scatter for the CPU give what gloo's own do."""

import pytest
import torch
from torch import distributed

from orchestrator.engine.backends import gloo
from tests.support.ranks import on_ranks

SIZES = (1, 7, 2 * gloo.PIECE_ELEMENTS + 3)


def ours_and_gloos(_device):
    rank, ranks, pairs = distributed.get_rank(), distributed.get_world_size(), []
    for size in SIZES:
        whole = torch.randint(100, (ranks * size,), generator=torch.Generator().manual_seed(rank)).float()
        gathered, expected = torch.empty_like(whole), list(torch.empty(ranks, size))
        gloo.all_gather(gathered, whole[:size], async_op=True).wait()
        distributed.all_gather(expected, whole[:size])
        pairs.append((gathered, torch.cat(expected)))
        distributed.all_reduce(total := whole.clone())
        for output in (torch.empty(size), whole.chunk(ranks)[rank]):
            gloo.reduce_scatter(output, whole, distributed.ReduceOp.SUM)
            pairs.append((output, total.chunk(ranks)[rank]))
    return [torch.equal(*pair) for pair in pairs]


@pytest.mark.parametrize("ranks", [1, 3])
def test_both_agree_with_gloo_in_pieces_and_in_place(ranks):
    assert on_ranks(ranks, ours_and_gloos) == [[True] * 3 * len(SIZES)] * ranks
