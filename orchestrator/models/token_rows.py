"""Training a few tokens' rows of frozen embeddings and of a frozen head, as part of an adapter.

The rows are a small parameter of their own, [tokens, width], which takes the place of the table's rows. It is saved as
PEFT's `trainable_token_indices`. PEFT's own layer copies the whole table in every pass, and needs its whole gradient.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.models.adapter_names import TOKEN_ROWS


class _Embedding(nn.Embedding):
    token_rows: nn.Parameter
    token_ids: Tensor

    def forward(self, tokens: Tensor) -> Tensor:
        sorted_ids, order = self.token_ids.sort()
        places = torch.searchsorted(sorted_ids, tokens.contiguous()).clamp_(max=len(sorted_ids) - 1)
        is_trained = sorted_ids[places] == tokens
        trained = functional.embedding(order[places], self.token_rows)
        return torch.where(is_trained[..., None], trained, super().forward(tokens))


class _Head(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return with_token_rows(super().forward(hidden), hidden, self)


def with_token_rows(logits: Tensor, hidden: Tensor, head: Any) -> Tensor:
    """Gives the logits, [..., vocabulary], with those of the trained tokens computed from their own rows."""
    bias = None if head.bias is None else head.bias[head.token_ids]
    return logits.index_copy(-1, head.token_ids, functional.linear(hidden, head.token_rows, bias))


def can_have_token_rows(table: nn.Module) -> bool:
    """A subclass of a linear layer computes something of its own from its whole weight."""
    return isinstance(table, nn.Embedding) or type(table) is nn.Linear


def add_token_rows(tables: Mapping[str, Any], ids_by_table: Mapping[str, Sequence[int]]) -> None:
    """Gives weightless rows to the tables that are named, and the same rows to those that are tied to them."""
    for name, ids in ids_by_table.items():
        weight = tables[name].weight
        rows = nn.Parameter(weight.new_empty(len(ids), weight.shape[1]))
        for table in tables.values():
            if table.weight is weight:
                table.__class__ = _with_rows(table.__class__)
                table.register_parameter(TOKEN_ROWS, rows)
                table.register_buffer("token_ids", torch.tensor(ids), persistent=False)


def tables_with_rows(model: nn.Module) -> dict[str, Any]:
    """Gives them by the name of their weight."""
    return {
        f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, _Embedding | _Head)
    }


def is_row_trained(table: Any, token: int) -> bool:
    return table.weight.requires_grad or (hasattr(table, TOKEN_ROWS) and token in table.token_ids)


@cache
def _with_rows(stock: type) -> type:
    if stock is nn.Linear:
        return _Head
    if stock is nn.Embedding:
        return _Embedding
    # A subclass scales what `nn.Embedding` gives it, so our lookup comes between the two.
    return type(stock.__name__, (stock, _Embedding), {"__module__": __name__})
