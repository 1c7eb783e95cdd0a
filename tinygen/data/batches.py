"""Sequences of tokens for training and scoring. A training batch depends on seed and step alone."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tinygen.data.tokenizer import Tokenizer
from tinygen.data.tokens import Tokens

Array = NDArray[np.int64]

NO_PART = -1
PADDING = -1  # the place, and the segment, of a slot that holds no token
RECORDS_PER_PASS = 1_000_000  # bounds the memory and the wait that a shuffle costs


@dataclass(frozen=True)
class Batch:
    ids: Array  # (B, T + 1): each of the first T is read, and predicts the one after it
    segments: Array | None  # (B, T): which record each input is part of; None for running text
    loss_mask: NDArray[np.bool_]  # (B, T): which predictions count

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, sequences: slice) -> "Batch":
        segments = None if self.segments is None else self.segments[sequences]
        return Batch(self.ids[sequences], segments, self.loss_mask[sequences])

    @property
    def inputs(self) -> Array:
        return self.ids[:, :-1]

    @property
    def targets(self) -> Array:
        return self.ids[:, 1:]

    @property
    def target_count(self) -> int:
        return int(self.loss_mask.sum())

    def cut(self, windows: int) -> "Batch":
        """Each sequence as that many shorter ones."""
        shape = (len(self) * windows, -1)
        ids = np.hstack([self.inputs.reshape(shape)[:, :1], self.targets.reshape(shape)])
        segments = None if self.segments is None else self.segments.reshape(shape)
        return Batch(ids, segments, self.loss_mask.reshape(shape))


def gather(tokens: Tokens, places: Array) -> Batch:
    """The batch whose inputs are at these (B, T) places in the corpus.

    Where places jump, from a record's end to another's start or to padding, both sides hold the
    separator. So each target is also the next input.
    """
    ids = tokens.ids[np.hstack([places[:, :1], places + 1])].astype(np.int64)
    is_text = places != PADDING
    if not tokens.is_records:
        return Batch(ids, None, is_text)
    records = np.searchsorted(tokens.bounds, places, side="right")
    return Batch(ids, np.where(is_text, records, PADDING), is_text)


class Sequences(Protocol):
    """One pass over a corpus."""

    def __len__(self) -> int: ...

    def places(self, indices: Array) -> Array: ...


class TextWindows:
    """Running text as a ring, cut into windows from a fresh offset and shuffled."""

    def __init__(self, tokens: Tokens, seq_len: int, random: np.random.Generator) -> None:
        self.ring = len(tokens.ids) - 1  # the last separator is the first again
        self.seq_len = seq_len
        order = random.permutation(math.ceil(self.ring / seq_len))
        self.starts = random.integers(self.ring) + seq_len * order

    def __len__(self) -> int:
        return len(self.starts)

    def places(self, indices: Array) -> Array:
        return (self.starts[indices, None] + np.arange(self.seq_len)) % self.ring


class PackedRecords:
    """Records laid end to end in the order given, and cut into sequences.

    A record that fits in a sequence is never cut. A longer one is. If `flow`, it starts in whatever
    room the last sequence has left, so that its windows fall elsewhere in every order.
    """

    def __init__(self, tokens: Tokens, seq_len: int, order: Array, flow: bool) -> None:
        self.seq_len = seq_len
        self.sources = tokens.bounds[order]
        self.starts = np.cumsum(np.append(0, tokens.bounds[order + 1] - self.sources))
        self.cuts = np.fromiter(_cuts(self.starts.tolist(), seq_len, flow), np.int64)

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def places(self, indices: Array) -> Array:
        slots = self.cuts[indices, None] + np.arange(
            self.seq_len
        )  # (B, T), along the laid-out line
        records = np.searchsorted(self.starts[:-1], slots, side="right") - 1
        places = self.sources[records] + slots - self.starts[records]
        return np.where(slots < self.cuts[indices + 1, None], places, PADDING)


def _cuts(starts: Sequence[int], seq_len: int, flow: bool) -> Iterator[int]:
    cut, end = 0, starts[-1]
    yield cut
    while cut + seq_len < end:
        record = bisect_right(starts, cut + seq_len) - 1  # the one that a full sequence would cut
        is_long = starts[record + 1] - starts[record] > seq_len
        must_cut = starts[record] <= cut or (flow and is_long)
        cut = cut + seq_len if must_cut else starts[record]
        yield cut
    yield end


class TrainingBatches:
    """Shuffled passes over the corpus, one after another; step n takes the nth batch."""

    def __init__(self, tokens: Tokens, seq_len: int, batch_size: int, seed: int) -> None:
        self.tokens = tokens
        self.seq_len = seq_len
        self.batch_size = batch_size
        self.seed = seed
        self._enter_pass(0, first=0)

    def __getitem__(self, step: int) -> Batch:
        """Steps count from 0."""
        index, end = step * self.batch_size, (step + 1) * self.batch_size
        if index < self.first:
            self._enter_pass(0, first=0)
        places = []
        while index < end:
            past = self.first + len(self.sequences)
            if index < past:
                places.append(self.sequences.places(np.arange(index, min(end, past)) - self.first))
                index = min(end, past)
            else:
                self._enter_pass(self.pass_number + 1, first=past)
        return gather(self.tokens, np.concatenate(places))

    def _enter_pass(self, number: int, first: int) -> None:
        self.pass_number, self.first = number, first
        random = np.random.default_rng([self.seed, number])
        self.sequences: Sequences
        if self.tokens.is_records:
            # An epoch of very many records is several passes, each over every nth record.
            parts = math.ceil(self.tokens.documents / RECORDS_PER_PASS)
            order = random.permutation(np.arange(number % parts, self.tokens.documents, parts))
            self.sequences = PackedRecords(self.tokens, self.seq_len, order, flow=True)
        else:
            self.sequences = TextWindows(self.tokens, self.seq_len, random)


def scoring_batches(tokens: Tokens, seq_len: int, batch_size: int) -> Iterator[Batch]:
    """Every token as a target exactly once, in consecutive windows, the last short one included."""
    end = len(tokens.ids) - 1
    seq_len = min(seq_len, end)  # a short text should not cost a long context
    if tokens.is_records:
        packed = PackedRecords(tokens, seq_len, np.arange(tokens.documents), flow=False)
        for first in range(0, len(packed), batch_size):
            indices = np.arange(first, min(first + batch_size, len(packed)))
            yield gather(tokens, packed.places(indices))
        return
    for first in range(0, end, batch_size * seq_len):
        starts = np.arange(first, min(first + batch_size * seq_len, end), seq_len)
        places = starts[:, None] + np.arange(seq_len)
        batch = gather(tokens, np.where(places < end, places, PADDING))
        # Where running text ends is no part of it, so separators go unscored.
        yield replace(batch, loss_mask=batch.loss_mask & ~np.isin(places + 1, tokens.bounds))


class BpeDropout:
    """Splits some tokens into the two they were merged from, so that no two epochs are alike."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer, self.seed = tokenizer, seed

    @cached_property
    def parts(self) -> Array:
        """(V, 2): what each token was merged from."""
        parts = np.full((self.tokenizer.vocab_size, 2), NO_PART)
        for token, pair in self.tokenizer.merges.items():
            parts[token] = pair
        return parts

    def __call__(self, batch: Batch, step: int, probability: float) -> Batch:
        """The same text in more tokens. What no longer fits falls off the end of its sequence."""
        random = np.random.default_rng([self.seed, step, 1])  # the 1 sets it apart from shuffling
        whole = batch.targets  # (B, T)
        parts = self.parts[whole]  # (B, T, 2)
        is_split = (random.random(whole.shape) < probability) & (parts[..., 0] != NO_PART)
        unsplit = np.stack([whole, np.full_like(whole, NO_PART)], axis=-1)
        slots = np.where(is_split[..., None], parts, unsplit).reshape(len(whole), -1)  # (B, 2T)
        used = np.argsort(slots == NO_PART, axis=1, kind="stable")[:, : whole.shape[1]]  # (B, T)

        ids = np.hstack([batch.ids[:, :1], np.take_along_axis(slots, used, axis=1)])
        origins = np.arange(len(whole))[:, None], used // 2  # a part is masked as its token was
        segments = None if batch.segments is None else batch.segments[origins]
        return Batch(ids, segments, batch.loss_mask[origins])
