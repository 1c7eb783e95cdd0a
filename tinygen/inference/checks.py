"""Four tests that a model's scores are honest, each through its real forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tinygen.config.schema import Precision
from tinygen.corpus.batches import Batch
from tinygen.corpus.tokens import Tokens
from tinygen.inference.leaks import changed, find_leak, other_tokens, stages
from tinygen.inference.scoring import summed_loss
from tinygen.model import masks
from tinygen.model.decoder import Decoder

CUTS_FLOPS = 1.5e11  # every cut is tried if that takes no more than a few seconds
MIN_CUTS = 4
MAX_TOKENS = 1024
SHORT_TOKENS = 96  # for the tests that go one token at a time
TOLERANCE = 2e-3  # nats. In fp32, a change of shape rounds sums in another order, and no more.


class Finding(NamedTuple):
    name: str
    claim: str
    passed: bool
    evidence: str


def check(decoder: Decoder, text: Tokens | None, precisions: Sequence[Precision]) -> list[Finding]:
    """`precisions` are those of training. Sampling and scoring are always in fp32."""
    ids = _ids(decoder, text, min(decoder.shape.seq_len, MAX_TOKENS))
    short = ids[:, :SHORT_TOKENS]
    stepwise = logits_one_at_a_time(decoder, short)
    return [
        _future(decoder, ids, precisions),
        _neighbours(decoder, short, precisions),
        _cache(decoder, short, stepwise),
        _loss(decoder, short, stepwise),
    ]


@torch.inference_mode()
def logits_one_at_a_time(decoder: Decoder, ids: Tensor) -> Tensor:
    """(B, T, V). No mask could leak here: the future has not yet been given."""
    cache = decoder.new_cache()
    return torch.cat([decoder(column, cache=cache) for column in ids.split(1, dim=1)], dim=1)


def _future(decoder: Decoder, ids: Tensor, precisions: Sequence[Precision]) -> Finding:
    length = ids.size(1)
    pass_flops = length * decoder.shape.flops_per_token / 3
    count = max(MIN_CUTS, int(CUTS_FLOPS / len(precisions) / pass_flops))
    cuts = sorted({*np.linspace(1, length - 1, min(count, length)).round().astype(int).tolist()})
    claim = "Later tokens change nothing earlier"
    for precision in precisions:
        if leak := find_leak(decoder, ids, cuts, precision):
            return Finding("future", claim, False, f"{leak}, in {precision}")
    tried = f"{len(cuts)} of {length - 1} cuts, every layer, in {' and '.join(precisions)}"
    return Finding("future", claim, True, tried)


def _neighbours(decoder: Decoder, ids: Tensor, precisions: Sequence[Precision]) -> Finding:
    """The middle third of the row is the text. It is put after padding, and between records."""
    claim, length = "Padding and neighbouring records change nothing", ids.size(1)
    start, end = max(1, length // 3), max(2, 2 * length // 3)
    columns = torch.arange(length, device=ids.device)[None]
    layouts = {
        "padding": masks.left_padding([end - start, end], end)[:1].to(ids.device),
        "a neighbouring record": (columns >= start).long() + (columns >= end),
    }
    alone, gaps = stages(decoder, ids[:, start:end], None, "fp32")[-1], []
    for what, segments in layouts.items():
        row = ids[:, : segments.size(1)]
        altered = row.where(segments == 1, other_tokens(row, decoder))
        for precision in precisions:
            a, b = (stages(decoder, r, segments, precision)[-1][start:end] for r in (row, altered))
            if changed(a, b, precision).any():
                return Finding("neighbours", claim, False, f"{what} is seen, in {precision}")
        gaps.append(_gap(alone, stages(decoder, row, segments, "fp32")[-1][start:end]))
    return _within_tolerance("neighbours", claim, gaps)


@torch.inference_mode()
def _cache(decoder: Decoder, ids: Tensor, stepwise: Tensor) -> Finding:
    whole, cache = decoder(ids), decoder.new_cache()
    in_thirds = torch.cat([decoder(part, cache=cache) for part in ids.chunk(3, dim=1)], dim=1)
    gaps = [_gap(whole, stepwise), _gap(whole, in_thirds)]
    return _within_tolerance("cache", "Cached equals uncached", gaps)


@torch.inference_mode()
def _loss(decoder: Decoder, ids: Tensor, stepwise: Tensor) -> Finding:
    row = ids.cpu().numpy()
    batch = Batch(row[:, :-1], row[:, 1:], None)
    forced = summed_loss(decoder, batch).item() / batch.target_count
    honest = F.cross_entropy(stepwise[0, :-1], ids[0, 1:]).item()
    claim = "Teacher-forced loss equals token-by-token loss"
    evidence = f"{forced:.4f} and {honest:.4f} nats per token"
    return Finding("loss", claim, abs(forced - honest) < TOLERANCE, evidence)


def _ids(decoder: Decoder, text: Tokens | None, length: int) -> Tensor:
    """(1, T), from the text if there is one. The tests hold for any tokens at all."""
    if text is None:
        row = np.random.default_rng(0).integers(decoder.shape.vocab_size, size=length)
    else:
        row = np.resize(text.ids[:length], length).astype(np.int64)
    return torch.from_numpy(row)[None].to(decoder.device)


def _gap(logits: Tensor, others: Tensor) -> float:
    return (logits.log_softmax(-1) - others.log_softmax(-1)).abs().max().item()


def _within_tolerance(name: str, claim: str, gaps: list[float]) -> Finding:
    worst = float(np.max(gaps))  # which, unlike max, keeps a NaN
    return Finding(name, claim, worst < TOLERANCE, f"they differ by at most {worst:.1g} nats")
