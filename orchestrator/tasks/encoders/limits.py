"""What a model can take in, and what becomes of longer examples."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from orchestrator.data.rows import Place, RowError
from orchestrator.data.tally import Tally
from orchestrator.models.families.table import family_of
from orchestrator.spec.data import DataSpec
from orchestrator.spec.errors import MissingEmbeddingsError
from orchestrator.spec.job import Job
from orchestrator.tasks.encoders.tokens import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

BLOCK_LENGTH = 512
"""The length of the `text` task's blocks where the job gives none."""

_ANY_LENGTH = 2**31 - 1
_LARGER_EMBEDDING = (
    "A run that is trained already cannot take more. A new one gets rows for a tokenizer that extends the model's own, "
    "unless model.config has a vocab_size; for any other tokenizer, set model.init: random."
)


@dataclass(frozen=True)
class Limits:
    vocabulary: int | None
    positions: int | None
    """The size of a table of positions, past which the model fails."""
    trained_positions: int | None
    """The length past which a model with rotary or relative positions works, though it never has."""

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> "Limits":
        text = config.get_text_config(decoder=True) if hasattr(config, "text_config") else config
        positions = getattr(text, "max_position_embeddings", None)
        family = family_of(text)
        if positions:
            positions -= family.first_position
        is_relative = any(getattr(text, key, None) for key in ("rope_parameters", "rope_theta", "alibi"))
        is_relative |= not family.has_positions
        return cls(getattr(text, "vocab_size", None), *((None, positions) if is_relative else (positions, None)))

    def require_room_for(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Added tokens past the embedding are common, and need rows only where the data has them."""
        if self.vocabulary is not None and tokenizer.vocab_size > self.vocabulary:
            raise MissingEmbeddingsError(
                f"the tokenizer of {tokenizer.name_or_path} has {tokenizer.vocab_size:,} tokens, but the model has "
                f"embeddings for only {self.vocabulary:,} tokens. {_LARGER_EMBEDDING}"
            )

    def require_known(self, ids: pa.ListArray, tokens: Tokens) -> None:
        largest = int(np.max(ids.flatten().to_numpy(), initial=0))
        if self.vocabulary is not None and largest >= self.vocabulary:
            raise MissingEmbeddingsError(
                f"the data has the token {tokens.spelling(largest)!r} (id {largest:,}), but the model has embeddings "
                f"for only {self.vocabulary:,} tokens. {_LARGER_EMBEDDING}"
            )


def length_limit(job: Job, config: "PreTrainedConfig") -> int | None:
    """Resolves `data.max_length`. Left out, only a table of positions is a limit. None means that there is none."""
    context = Limits.of(config).positions
    if job.task_kind.joins_documents:
        return job.data.max_length or min(BLOCK_LENGTH, context or BLOCK_LENGTH)
    return job.data.max_length or context


@dataclass(frozen=True)
class Fitting:
    max_length: int
    overlong: str
    positions: int | None
    is_given: bool
    """Whether the job gives `max_length`. Otherwise it is the model's number of positions."""

    @classmethod
    def of(cls, spec: DataSpec, limits: Limits) -> "Fitting":
        max_length = spec.max_length or limits.positions or _ANY_LENGTH
        return cls(max_length, spec.overlong or "truncate", limits.positions, spec.max_length is not None)

    def keeps(self, length: int, place: Place, tally: Tally) -> bool:
        """Tells whether a row of this length goes on, to be cut if need be."""
        if length > self.max_length and not self.is_given:
            tally.counts["past_positions"] += 1
        if length > self.max_length and self.overlong == "error":
            limit, remedy = ("data.max_length", "Raise that") if self.is_given else ("the model holds", "Shorten it")
            raise RowError(
                f"the example has {length:,} tokens, more than {limit} ({self.max_length:,}). "
                f"{remedy}, or set data.overlong to truncate or drop.",
                place,
            )
        if length > self.max_length and self.overlong == "drop":
            tally.note("overlong", place)
            return False
        if self.positions and min(length, self.max_length) > self.positions:
            raise RowError(
                f"the example has {length:,} tokens, but the model has only {self.positions:,} positions. "
                "Lower data.max_length to that, or remove it.",
                place,
            )
        return True
