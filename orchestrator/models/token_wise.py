"""Checks, on a model's small copy, of which of its parts work token by token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.models.attention import attend_one_by_one, packed_inputs, part_of_row
from orchestrator.models.experts.layer import route_experts
from orchestrator.models.long_context.chunking import set_chunking
from orchestrator.models.network import Network
from orchestrator.models.packed import Packed, PackedRow
from orchestrator.models.small_copy import run_once

_TOLERANCE = 1e-3


def chunks_exactly(network: Network) -> bool:
    """Tells whether the model has MLPs, and gives the same logits when they get one token at a time."""
    expected = run_once(network.model)
    modules = []
    try:
        route_experts(network.model)
        modules = network.chunkable_modules()
        set_chunking(modules, 1)
        has_mlps = any(weight.dim() > 1 for module in modules for weight in module.parameters())
        return has_mlps and _agree(run_once(network.model), expected)
    except Exception:  # an MLP may take or give anything besides its tokens
        return False
    finally:
        set_chunking(modules, 0)


def splits_exactly(network: Network, lengths: Sequence[int]) -> bool:
    """Tells whether a worker that holds only the end of a packed row gets its hidden states, given attention's outputs.

    The worker must also give attention the queries, keys and values that the whole row has there.
    """
    tokens = torch.arange(3, 3 + sum(lengths))[None]
    start = tokens.shape[1] - lengths[-1] // 2  # within the last example
    calls = []

    def record(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        assert query.shape[1] == network.model.config.get_text_config().num_attention_heads
        outputs = attend_one_by_one(query, key, value, *others)
        calls.append(((query, key, value), outputs))
        return outputs

    def replay(*operands: Any) -> Tensor:
        whole, outputs = calls.pop(0)
        for own, of_the_row in zip(operands, whole, strict=False):
            if not _agree(own, of_the_row[:, :, start:]):
                raise ValueError("attention gets other operands")
        return outputs[:, start:]

    try:
        inputs = packed_inputs(network.model, tokens, Packed.of(torch.tensor(lengths), tokens.device), record)
        expected = network.hidden_states(**inputs)[:, start:]
        own = part_of_row(inputs | {"attend": replay}, lambda row: row[:, start:])
        return _agree(network.hidden_states(**own), expected)
    except Exception:  # a recurrent layer refuses a part of a row in its own way
        return False


def shares_exactly(network: Network, length: int) -> bool:
    """Tells whether sequences that fork early, late and never get from a tree what they get from a packed row."""
    trunk = np.arange(3, 3 + length)
    row = PackedRow.of([trunk, np.append(trunk[:2], trunk[::-1]), np.append(trunk[:-2], trunk[:3]), trunk[:-1]])
    try:
        return _agree(network.packed_hidden_states(row.sharing_prefixes()), network.packed_hidden_states(row))
    except Exception:  # a model may look into the layout in its own way
        return False


def skips_exactly(network: Network, length: int) -> bool:
    """Tells whether the tokens that are read keep their hidden states when the last layer skips the others."""
    row = PackedRow.of([np.arange(3, 3 + length)], read=np.array([1, length - 1]))
    expected = network.packed_hidden_states(row)
    try:
        network.skips_unread = True
        network.recompute(0)
        return _agree(network.packed_hidden_states(row), expected)
    except Exception:  # a module may take or give anything besides its tokens
        return False
    finally:
        network.skips_unread = False
        network.recompute(0)


def _agree(found: Tensor, expected: Tensor) -> bool:
    errors = (found - expected).norm(dim=-1)
    return bool((errors <= _TOLERANCE * expected.norm(dim=-1)).all())
