"""What bzip2 makes of the same text: a score that a model must beat to have learnt anything."""

import bz2
import math
from itertools import pairwise
from typing import NamedTuple

from tinygen.corpus.prepared import Corpus
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.corpus.tokens import Tokens
from tinygen.inference.scoring import Score
from tinygen.inference.text_model import TextModel

BLOCK_BYTES = 899_000  # bzip2 draws on nothing outside its block


class Compressed(NamedTuple):
    """In the units of `Score`."""

    loss: float
    bits_per_byte: float | None


class Evaluation(NamedTuple):
    score: Score
    bzip2: Compressed
    primed_bzip2: Compressed | None  # given the training text first


def beside_bzip2(model: TextModel, tokens: Tokens, corpus: Corpus | None) -> Evaluation:
    score, tokenizer = model.score_tokens(tokens), model.tokenizer
    has_room = tokens.text_bytes < BLOCK_BYTES / 2
    primed = compress(tokens, tokenizer, after=corpus.train) if corpus and has_room else None
    return Evaluation(score, compress(tokens, tokenizer), primed)


def compress(tokens: Tokens, tokenizer: Tokenizer, after: Tokens | None = None) -> Compressed:
    """With `after`, the extra size when the text follows as much of that as fits in a block."""
    text, known = _as_bytes(tokens, tokenizer, len(tokens.ids)), b""
    if after and (room := BLOCK_BYTES - len(text)) > 0:
        known = _as_bytes(after, tokenizer, room)[-room:]
    bits = 8 * (len(bz2.compress(known + text)) - len(bz2.compress(known)))
    per_byte = bits / tokens.scored_bytes if tokenizer.lossless else None
    return Compressed(bits * math.log(2) / tokens.scored_tokens, per_byte)


def _as_bytes(tokens: Tokens, tokenizer: Tokenizer, last: int) -> bytes:
    """Of the last so many tokens, with a newline for each document's end."""
    first = max(0, len(tokens.ids) - 1 - last)
    edges = [first, *tokens.bounds[tokens.bounds.searchsorted(first, side="right") :].tolist()]
    documents = (tokens.ids[start + 1 : end].tolist() for start, end in pairwise(edges))
    return "".join(f"{tokenizer.decode(ids)}\n" for ids in documents).encode()
