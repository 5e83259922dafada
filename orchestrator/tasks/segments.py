"""Decodes an example into trained and untrained pieces of text, for `check` to show."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from orchestrator.data.examples import SEQUENCES
from orchestrator.spec.findings import Segment

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def token_segments(tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
    """Shows one sequence with its loss mask, or an encoder-decoder model's source and target."""
    if "target_ids" in example:
        return [
            Segment(text=tokenizer.decode(example["input_ids"]), trained=False),
            Segment(text=tokenizer.decode(example["target_ids"]), trained=True),
        ]

    def decoded(start: int, end: int) -> str:
        text = tokenizer.decode(example["input_ids"][start:end], clean_up_tokenization_spaces=False)
        return text.rstrip("\ufffd") if end < example["length"] else text

    segments = []
    earlier = start = 0
    for trained, run in groupby(example["trained"]):
        end = start + len(list(run))
        # Decoding starts a segment earlier. Alone, a token can lose its space or be half a character.
        segments.append(Segment(text=decoded(earlier, end)[len(decoded(earlier, start)) :], trained=trained))
        earlier, start = start, end
    return segments


def answer_segments(
    tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any], *, best: str, other: str
) -> list[Segment]:
    """Shows a prompt once, and then each of its answers after the word `best` or `other`."""
    arrays = ("target_ids",) if "target_ids" in example else ("input_ids", "trained")
    segments = []
    start = 0
    for number, length in enumerate(example[SEQUENCES]):
        sequence = {name: example[name][start : start + length] for name in arrays}
        *prompt, answer = token_segments(tokenizer, example | sequence | {"length": length})
        if number == 0:
            segments += prompt
        word = best if number == example["label"] else other
        segments += [Segment(text=f"\n{word}: ", trained=False), answer]
        start += length
    return segments
