"""The tokens that a job adds to a model, and the first values of their rows in the embeddings and the head.

A row starts as the mean of the rows of the pieces that spelled its token before. The model then reads the token much
as it read those pieces, and gives it a logit between theirs, so a new token disturbs little at the first step.
"""

import json
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.models.config import load_config, load_tokenizer
from orchestrator.spec.model import ModelSpec

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class NewTokens:
    ids: list[int] = field(default_factory=list)
    """The tokens whose rows train even under an adapter: `model.new_tokens`, and all past the stored embeddings."""
    pieces: dict[int, list[int]] = field(default_factory=dict)
    """For each token that has no row of its own yet, the stored tokens that spell it."""
    stored_rows: int = 0
    rows: int = 0

    @classmethod
    def of(cls, spec: ModelSpec) -> "NewTokens":
        if not spec.new_tokens and "vocab_size" not in spec.config:
            return cls()
        rows = _vocabulary_size(spec)
        stored_rows = rows
        if spec.init == "pretrained":
            stored_rows = _vocabulary_size(spec.model_copy(update={"config": {}, "new_tokens": None}))
        if not spec.new_tokens and rows <= stored_rows:
            return cls()
        tokenizer = load_tokenizer(spec)
        named = [tokenizer.convert_tokens_to_ids(token) for token in spec.new_tokens or ()]
        ids = sorted({*named, *range(stored_rows, rows)})
        if spec.init == "random":
            return cls(ids, {}, stored_rows, rows)
        # Many models have spare rows past their tokenizer, which an added token may get.
        known = min(stored_rows, len(load_tokenizer(spec.model_copy(update={"new_tokens": None}))))
        return cls(ids, _pieces(tokenizer, [token for token in ids if token >= known], known), stored_rows, rows)

    def extended(self, table: Tensor) -> Tensor:
        """Gives a stored table, [tokens, width], or the head's bias, [tokens], with the rows of the new tokens."""
        if len(table) != self.stored_rows or not self.pieces:
            return table
        mean = sum(rows.float().sum(dim=0) for rows in table.split(_ROWS_AT_ONCE)) / len(table)
        added = torch.as_tensor(mean).to(table.dtype).expand(self.rows - len(table), *table.shape[1:])
        extended = torch.cat([table, added])
        if table.dim() == 1:  # an adapter cannot hold it, so it stays as transformers' own resizing makes it
            return extended
        for token, pieces in self.pieces.items():
            if pieces:
                extended[token] = table[pieces].float().mean(dim=0)
        return extended


def token_tables(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Finds the modules that have a row for each token: the embeddings, also those for each layer, and the head."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == len(embeddings.weight):
            if module.weight is embeddings.weight or "embed_tokens" in name:
                tables[name] = module
        elif module is head:
            tables[name] = module
    return tables


def _vocabulary_size(spec: ModelSpec) -> int:
    return load_config(spec).get_text_config().vocab_size


def _pieces(tokenizer: PreTrainedTokenizerBase, tokens: list[int], known: int) -> dict[int, list[int]]:
    """Spells each of `tokens` with those below `known`. One that is part of the vocabulary proper gets no pieces."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    spellings = {token["id"]: token["content"] for token in description["added_tokens"]}
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < known]
    earlier = Tokenizer.from_str(json.dumps(description))
    earlier.no_padding()
    pieces = {}
    for token in tokens:
        ids = earlier.encode(spellings.get(token, ""), add_special_tokens=False).ids
        pieces[token] = [piece for piece in ids if piece < known]
    return pieces
