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
MIN_PRIMED_BYTES = 10_000  # the difference of two large sizes is off by a couple of hundred bytes


class Compressed(NamedTuple):
    """In the units of `Score`."""

    loss: float
    bits_per_byte: float | None


class Evaluation(NamedTuple):
    score: Score
    bzip2: Compressed
    primed_bzip2: Compressed | None  # given the training text first


def beside_bzip2(model: TextModel, tokens: Tokens, corpus: Corpus | None) -> Evaluation:
    primed = compress_primed(tokens, corpus) if corpus else None
    return Evaluation(model.score_tokens(tokens), compress(tokens, model.tokenizer), primed)


def compress_primed(tokens: Tokens, corpus: Corpus) -> Compressed | None:
    """The extra size when the text follows as much of the training text as fits in a block."""
    if not MIN_PRIMED_BYTES <= tokens.text_bytes < BLOCK_BYTES / 2:
        return None
    room = BLOCK_BYTES - tokens.text_bytes - tokens.documents
    known = _as_bytes(corpus.train, corpus.tokenizer, room)[-room:]
    return compress(tokens, corpus.tokenizer, known)


def compress(tokens: Tokens, tokenizer: Tokenizer, known: bytes = b"") -> Compressed:
    text = _as_bytes(tokens, tokenizer, len(tokens.ids))
    bits = 8 * (len(bz2.compress(known + text)) - len(bz2.compress(known)))
    per_byte = bits / tokens.scored_bytes if tokenizer.lossless else None
    return Compressed(bits * math.log(2) / tokens.scored_tokens, per_byte)


def _as_bytes(tokens: Tokens, tokenizer: Tokenizer, last: int) -> bytes:
    """Of the last so many tokens, with a newline for each document's end."""
    first = max(0, len(tokens.ids) - 1 - last)
    edges = [first, *tokens.bounds[tokens.bounds.searchsorted(first, side="right") :].tolist()]
    documents = (tokens.ids[start + 1 : end].tolist() for start, end in pairwise(edges))
    return "".join(f"{tokenizer.decode(ids)}\n" for ids in documents).encode()
