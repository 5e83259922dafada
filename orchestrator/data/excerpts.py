"""Long documents in parts, so that a tokenizer never holds a whole book."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

EXCERPT_CHARACTERS = 2**15
CONTEXT_CHARACTERS = 128

# Places where tokenizers nearly always begin a token, the safest first. Each matches up to the last such place.
_UP_TO_BOUNDARY = tuple(re.compile(f"(?s).*{boundary}") for boundary in (r"\S(?= \S)", r"\n(?=\S)", r"\W(?=\w)"))


class Excerpt(NamedTuple):
    """Part of a document. With the text around it, it gets the tokens that it has in the whole."""

    before: str
    """Empty at the start of the document."""
    text: str
    after: str
    """Empty at the end of the document."""


def excerpts(pieces: Iterable[str]) -> Iterator[Excerpt]:
    """Cuts the document that `pieces` make up. Where it is cut does not depend on their sizes."""
    before, pending = "", ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > EXCERPT_CHARACTERS + CONTEXT_CHARACTERS:
            end = _boundary(pending, start + EXCERPT_CHARACTERS // 2, start + EXCERPT_CHARACTERS)
            excerpt = Excerpt(before, pending[start:end], pending[end : end + CONTEXT_CHARACTERS])
            yield excerpt
            before, start = excerpt.text[-CONTEXT_CHARACTERS:], end
        pending = pending[start:]
    if pending:
        yield Excerpt(before, pending, "")


def _boundary(text: str, earliest: int, latest: int) -> int:
    matches = (pattern.match(text, earliest, latest) for pattern in _UP_TO_BOUNDARY)
    return next((match.end() for match in matches if match), latest)
