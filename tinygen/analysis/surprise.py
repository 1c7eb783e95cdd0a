"""Text in stretches, each with how much it surprised the model."""

import math
from typing import NamedTuple

import torch
from torch.nn import functional as F

from tinygen.corpus.batches import IGNORED, scoring_batches
from tinygen.corpus.tokenizer import TextStream
from tinygen.corpus.tokens import Tokens
from tinygen.inference.scoring import tensors_of
from tinygen.inference.text_model import TextModel

RECORD_END = "⏎\n"


class Surprise(NamedTuple):
    text: str  # a token, or the few that make up a character
    bits: float


@torch.inference_mode()
def surprises(model: TextModel, tokens: Tokens, count: int) -> list[Surprise]:
    """Of the first `count` tokens, scored just as `eval` scores them."""
    decoder, scored = model.decoder, list[tuple[int, float]]()
    for batch in scoring_batches(tokens, decoder.shape.seq_len, batch_size=1):
        inputs, targets, segments = tensors_of(batch, decoder.device)
        nats = F.cross_entropy(decoder(inputs, segments)[0], targets[0], reduction="none")
        pairs = zip(targets[0].tolist(), nats.tolist(), strict=True)
        scored += [(token, loss) for token, loss in pairs if token != IGNORED]
        if len(scored) >= count:
            break

    found, stream, owed = [], TextStream(model.tokenizer), 0.0
    for token, loss in scored[:count]:
        owed += loss / math.log(2)
        if text := RECORD_END if token == model.tokenizer.separator else stream.add(token):
            found.append(Surprise(text, owed))
            owed = 0.0
    return found
