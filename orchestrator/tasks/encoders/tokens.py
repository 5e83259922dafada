"""A tokenizer reduced to what encoding needs: ids, and where in the text each token lies."""

import hashlib
from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

from tokenizers import Encoding, Tokenizer

from orchestrator.data.tally import Tally
from orchestrator.spec.errors import JobError
from orchestrator.spec.model import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


class Tokens:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", needs_end: bool = True) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise JobError(
                f"{type(tokenizer).__name__} does not tell where its tokens lie in the text, which masks depend on. "
                "Name a tokenizer that has a tokenizer.json in model.tokenizer."
            )
        if needs_end and tokenizer.eos_token_id is None:
            raise JobError(
                f"the tokenizer of {tokenizer.name_or_path} has no end token, so the model cannot learn to stop. "
                "Choose a model that generates text, or set model.tokenizer."
            )
        self.end: int = tokenizer.eos_token_id or 0
        self.prefix, self.suffix = special_tokens_around(tokenizer)
        # Byte-level tokenizers know every text, and only lend the name to another special token.
        is_lent = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        is_lent = is_lent or getattr(tokenizer.backend_tokenizer.model, "unk_token", "") is None
        self.unknown: int | None = None if is_lent else tokenizer.unk_token_id
        self._unknown_spelling = tokenizer.unk_token

        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = None  # some trim the offsets
        self._splits_special_tokens = bool(tokenizer.split_special_tokens)
        settings = (self.end, self.prefix, self.suffix, self.unknown, self._splits_special_tokens)
        self.identity = hashlib.sha256(f"{self._backend.to_str()} {settings}".encode()).hexdigest()

    def encode(self, texts: list[str], tally: Tally | None = None) -> list[Encoding]:
        """Tokenizes the texts, without adding special tokens around them."""
        if self._backend.encode_special_tokens != self._splits_special_tokens:  # a pickle forgets it
            self._backend.encode_special_tokens = self._splits_special_tokens
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        if tally and self.unknown is not None:
            self._count_unknown(texts, encodings, tally)
        return encodings

    def continuation(self, text: str) -> list[int]:
        """Tokenizes a text that goes on from another, and so gets no space before it as a first word may."""
        for before in ("\n", "0", "a"):
            (encoding,) = self.encode([before + text])
            first, is_shared = token_at(encoding, len(before))
            if not is_shared:
                return encoding.ids[first:]
        return self.encode([text])[0].ids

    def _count_unknown(self, texts: list[str], encodings: list[Encoding], tally: Tally) -> None:
        """One unknown token may stand for a whole sentence. One that is typed out, as a separator is, loses nothing."""
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            if self.unknown not in ids:
                continue
            unknown_spans = [_offsets(encoding, index) for index, token in enumerate(ids) if token == self.unknown]
            for start, end in unknown_spans:
                lost = text[start:end].strip()
                if lost == self._unknown_spelling:
                    tally.counts["typed_unknown_tokens"] += 1
                else:
                    tally.counts["unknown_characters"] += end - start
                    tally.note_unknown(lost)

    def missing_prefix(self, ids: list[int]) -> list[int]:
        """Returns the tokenizer's start tokens, unless the text has brought them along."""
        return [] if ids[: len(self.prefix)] == self.prefix else self.prefix

    def spelling(self, token: int) -> str | None:
        return self._backend.id_to_token(token)


def end_tokens(spec: ModelSpec, config: "PreTrainedConfig") -> list[int]:
    """Returns the ids at which the model stops before it is trained here, by its generation config and its config."""
    from orchestrator.models.weight_files import generation_settings

    stored = _as_list(generation_settings(spec).get("eos_token_id"))
    own = _as_list(getattr(config.get_text_config(), "eos_token_id", None))
    # Stored ids that lack the config's are those of another tokenizer, or are overruled by the job.
    is_config_changed = (spec.init == "random" and spec.tokenizer) or "eos_token_id" in spec.config
    if is_config_changed and not set(own) <= set(stored):
        return own
    return list(dict.fromkeys([*stored, *own]))


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def special_tokens_around(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer puts before and after any text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids = probe["input_ids"]
    is_special = probe["special_tokens_mask"]
    if 0 not in is_special:
        return [], []
    before = is_special.index(0)
    after = is_special[::-1].index(0)
    return ids[:before], ids[len(ids) - after :]


def token_at(encoding: Encoding, character: int) -> tuple[int, bool]:
    """Returns the first token that reaches past `character` characters, and whether it begins earlier."""
    index = encoding.char_to_token(character)
    if index is None:  # the end of the text, or a character that the tokenizer drops
        index = bisect_right(range(len(encoding)), character, key=lambda token: _offsets(encoding, token)[1])
    return index, index < len(encoding) and _offsets(encoding, index)[0] < character


def tokens_before(encoding: Encoding, character: int) -> int:
    """Counts the tokens that begin within the first `character` characters."""
    return bisect_left(range(len(encoding)), character, key=lambda token: _offsets(encoding, token)[0])


def _offsets(encoding: Encoding, token: int) -> tuple[int, int]:
    """This is far quicker than `encoding.offsets`, which builds a tuple for every token."""
    return encoding.token_to_chars(token) or (0, 0)
