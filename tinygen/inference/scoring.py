"""How well a model predicts text."""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional as F

from tinygen.corpus.batches import IGNORED, Batch, scoring_batches
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.corpus.tokens import Tokens
from tinygen.model.decoder import Decoder
from tinygen.model.devices import send

TOKENS_PER_BATCH = 2048


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    bits_per_byte: float | None  # None if the tokenizer loses text, as `word` does
    unknown_rate: float | None  # None unless the tokenizer has an unknown token
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # past that, a float overflows


def tensors_of(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    segments = None if batch.segments is None else send(batch.segments, device)
    return send(batch.inputs, device), send(batch.targets, device), segments


def summed_loss(decoder: Decoder, batch: Batch) -> Tensor:
    """Nats over every target of the batch, from one masked pass."""
    inputs, targets, segments = tensors_of(batch, decoder.device)
    logits = decoder(inputs, segments).flatten(0, 1)  # (B * T, V)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum")


@torch.inference_mode()
def total_nats(decoder: Decoder, tokens: Tokens, part: int = 0, parts: int = 1) -> float:
    """Over every `parts`th batch, so that several processes can share the work."""
    seq_len = decoder.shape.seq_len
    batches = scoring_batches(tokens, seq_len, max(1, TOKENS_PER_BATCH // seq_len))
    mine = islice(batches, part, None, parts)
    return sum(summed_loss(decoder, batch).item() for batch in mine)


def score_of(nats: float, tokens: Tokens, tokenizer: Tokenizer) -> Score:
    targets = tokens.scored_tokens
    bits_per_byte = nats / math.log(2) / tokens.scored_bytes if tokenizer.lossless else None
    unknown = None if tokenizer.music else tokenizer.unknown  # every event is known
    unknown_rate = None if unknown is None else int((tokens.ids == unknown).sum()) / targets
    return Score(nats / targets, bits_per_byte, unknown_rate, targets)
