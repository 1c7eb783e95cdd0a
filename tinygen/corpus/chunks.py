"""Cuts text into pieces small enough to encode, at places where the cut changes no token."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

CHUNK_CHARS = 16_384

# The tokenizer never joins across these, so either side encodes as it would in the whole.
LAST_SAFE_CUTS = (
    re.compile(r"(?s).*\S(?=[ \t\n\r])"),
    re.compile(r"(?s).*[^\W_](?=[,.;:!?\"，。；：！？、])"),  # for scripts without spaces
)


class Chunk(NamedTuple):
    text: str
    opens: bool  # whether a document starts here


def chunks_of(blocks: Iterable[str], size: int = CHUNK_CHARS) -> Iterator[Chunk]:
    """One document, given in blocks of any length, as chunks of at most `size` characters."""
    rest, opens = "", True
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > size:
            end = last_safe_cut(text, start, start + size)
            yield Chunk(text[start:end], opens)
            start, opens = end, False
        rest = text[start:]
    if rest:
        yield Chunk(rest, opens)


def last_safe_cut(text: str, start: int, end: int) -> int:
    """With no safe place, as in DNA, cut at `end`. That may split a token, but loses no text."""
    for pattern in LAST_SAFE_CUTS:
        if match := pattern.match(text, start, end + 1):
            return match.end()
    return end
