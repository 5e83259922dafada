"""Attention over a prefix tree through torch's fused kernels, so that the backward pass need not repeat it.

Within this module, queries, keys, values and outputs are [tokens, heads, width].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.models.attention import AttentionOptions
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernels.flash import compare_on, flash_keywords, has_packed_attention, suits_flash
from orchestrator.models.packed import Packed, PackedRow, to_device
from orchestrator.models.tree_attention import Block, attend_in_tree, blocks_of

aten = torch.ops.aten


def has_tree_attention(module: nn.Module) -> bool:
    """The table takes kernels with the same test for rivals, and these replace another method than flash.py's."""
    return has_packed_attention(module)


class _Call(Protocol):
    """One call of a kernel: some queries of the row, and the keys that are gathered for them."""

    @property
    def queries(self) -> slice: ...

    @property
    def keys(self) -> Tensor: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the outputs, and the logarithm of each softmax's denominator."""

    def backward(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Takes the outputs' gradient and all that `forward` took and gave. Gives the gradients of what it took."""


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, calls: Sequence[_Call], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = query.new_empty(query.shape)
        denominators = []
        for call in calls:
            gathered = (heads.index_select(0, call.keys) for heads in (key, value))
            outputs[call.queries], denominator = call.forward(query[call.queries], *gathered)
            denominators.append(denominator)
        context.calls = calls
        context.save_for_backward(query, key, value, outputs, *denominators)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, outputs, *denominators = context.saved_tensors
        of_query = torch.empty_like(outputs)
        # A prefix gets a term from every branch, and half precision would lose the later ones.
        of_key, of_value = (heads.new_zeros(heads.shape, dtype=torch.float32) for heads in (key, value))
        for call, denominator in zip(context.calls, denominators, strict=True):
            own = call.queries
            gathered = (heads.index_select(0, call.keys) for heads in (key, value))
            of_query[own], *terms = call.backward(gradient[own], query[own], *gathered, outputs[own], denominator)
            for total, term in zip((of_key, of_value), terms, strict=True):
                total.index_add_(0, call.keys, term.float())
        return None, of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def _attend(calls: Sequence[_Call], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Takes and gives the shapes of `attention.py`."""
    return _Gathering.apply(calls, *(heads.squeeze(0).transpose(0, 1) for heads in (query, key, value)))[None]


# On a GPU


@dataclass(frozen=True)
class _Branches:
    """Several branches in one call of variable-length flash attention. It aligns the last query with the last key."""

    queries: slice
    keys: Tensor
    layout: tuple[Tensor, Tensor, int, int]
    """The edges between the branches' queries and between their keys, and the most that a branch has of each."""
    options: AttentionOptions

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        results = aten._flash_attention_forward(query, key, value, *self.layout, 0.0, True, False, **self._keywords())
        return results[0], results[1]

    def backward(self, *tensors: Tensor) -> Sequence[Tensor]:
        gradient, *others = tensors
        no_dropout_state = gradient.new_empty(2, dtype=torch.uint64)
        operands = (gradient.contiguous(), *others, *self.layout, 0.0, True, no_dropout_state, no_dropout_state)
        return aten._flash_attention_backward(*operands, **self._keywords())

    def _keywords(self) -> dict[str, Any]:
        return flash_keywords(self.options, longest=self.layout[-1])


def _in_few_calls(packed: Packed, options: AttentionOptions) -> list[_Branches]:
    """No call gathers more keys than the row has tokens."""
    assert packed.paths
    places = packed.paths.places
    query_edges = np.cumsum([0, *packed.lengths])
    key_edges = query_edges + list(accumulate(packed.paths.shared, initial=0))
    calls = []
    first = 0
    while first < len(packed.lengths):
        end = int(np.searchsorted(key_edges, key_edges[first] + query_edges[-1], side="right"))
        queries, keys = query_edges[first:end], key_edges[first:end]
        on_device = [to_device((edges - edges[0]).astype(np.int32), places.device) for edges in (queries, keys)]
        layout = (on_device[0], on_device[1], int(np.diff(queries).max()), int(np.diff(keys).max()))
        calls.append(_Branches(slice(int(queries[0]), int(queries[-1])), places[keys[0] : keys[-1]], layout, options))
        first = end - 1
    return calls


def attend_with_flash(
    _network: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
) -> Tensor:
    assert packed.paths
    longest = max(map(sum, zip(packed.paths.shared, packed.lengths, strict=True)))
    if not suits_flash(query, value, longest, options):
        return attend_in_tree(query, key, value, packed, options)
    remembered = packed.paths.for_kernels
    if "flash" not in remembered:
        remembered["flash"] = _in_few_calls(packed, options)
    return _attend([replace(call, options=options) for call in remembered["flash"]], query, key, value)


# On the CPU


class _CpuBlock(Block):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        operands = map(_heads_first, (query, key, value))
        outputs, denominators = aten._scaled_dot_product_flash_attention_for_cpu(*operands, **self._keywords(query))
        return _tokens_first(outputs), denominators

    def backward(self, *tensors: Tensor) -> Sequence[Tensor]:
        *others, denominators = tensors
        operands = (*map(_heads_first, others), denominators, 0.0, False)
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, **self._keywords(others[0]))
        return [_tokens_first(gradient) for gradient in gradients]

    def _keywords(self, like: Tensor) -> dict[str, Any]:
        return {"attn_mask": torch.where(self.mask(), like.new_zeros(()), -torch.inf), "scale": self.options.scale}


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def attend_on_cpu(
    _network: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, options: AttentionOptions
) -> Tensor:
    if options.dropout or options.softcap or options.sinks is not None or query.dtype != value.dtype:
        return attend_in_tree(query, key, value, packed, options)
    return _attend([_CpuBlock(*block) for block in blocks_of(packed, options)], query, key, value)


def compare_tree_attention(attend: Callable[..., Tensor], probe: Probe) -> Comparison:
    """The tree forks three times, and one branch is a single token."""
    part = probe.tokens // 4
    trunk = np.arange(2 * part)
    sequences = [trunk, np.append(trunk[:part], -trunk[:part] - 1), np.append(trunk[: part + 1], -1)]
    sequences.append(np.append(trunk[:1], np.full(probe.tokens - 3 * part - 1, 2 * part)))
    packed = replace(PackedRow.of(sequences).sharing_prefixes(), device=probe.device).layout()
    return compare_on(packed, attend, attend_in_tree, probe)
