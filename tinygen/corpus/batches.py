"""Rows of tokens for training and for scoring. A training batch depends on seed and step alone."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tinygen.corpus.tokens import Tokens

Array = NDArray[np.int64]

IGNORED = -100  # a target that the loss leaves out
PADDING = -1  # the place, and the segment, of a slot that holds no token
RECORDS_PER_PASS = 1_000_000  # bounds the memory and the wait that a shuffle costs


@dataclass(frozen=True)
class Batch:
    inputs: Array  # (B, T)
    targets: Array  # (B, T): each input's next token
    segments: Array | None  # (B, T): which record a slot belongs to; None for running text

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice) -> "Batch":
        segments = None if self.segments is None else self.segments[rows]
        return Batch(self.inputs[rows], self.targets[rows], segments)

    def cut(self, windows: int) -> "Batch":
        """Each row as that many shorter ones."""
        shape = (len(self) * windows, -1)
        segments = None if self.segments is None else self.segments.reshape(shape)
        return Batch(self.inputs.reshape(shape), self.targets.reshape(shape), segments)

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORED).sum())


def gather(tokens: Tokens, places: Array) -> Batch:
    """The batch whose inputs are at these (B, T) places in the corpus."""
    empty = places == PADDING
    inputs = tokens.ids[places].astype(np.int64)
    targets = np.where(empty, IGNORED, tokens.ids[places + 1].astype(np.int64))
    if not tokens.records:
        return Batch(inputs, targets, None)
    records = np.searchsorted(tokens.bounds, places, side="right")
    return Batch(inputs, targets, np.where(empty, PADDING, records))


class Rows(Protocol):
    """One pass over a corpus."""

    def __len__(self) -> int: ...

    def places(self, rows: Array) -> Array: ...


class TextWindows:
    """Running text as a ring, cut into windows from a fresh offset and shuffled."""

    def __init__(self, tokens: Tokens, seq_len: int, random: np.random.Generator) -> None:
        self.ring = len(tokens.ids) - 1  # the last separator is the first again
        self.seq_len = seq_len
        order = random.permutation(math.ceil(self.ring / seq_len))
        self.starts = random.integers(self.ring) + seq_len * order

    def __len__(self) -> int:
        return len(self.starts)

    def places(self, rows: Array) -> Array:
        return (self.starts[rows, None] + np.arange(self.seq_len)) % self.ring


class PackedRecords:
    """Records laid end to end in the order given, and cut into rows.

    A record that fits in a row is never cut. A longer one is. If `flow`, it starts in whatever room
    the last row has left, so that its windows fall elsewhere in every order.
    """

    def __init__(self, tokens: Tokens, seq_len: int, order: Array, flow: bool) -> None:
        self.seq_len = seq_len
        self.sources = tokens.bounds[order]
        self.starts = np.cumsum(np.append(0, tokens.bounds[order + 1] - self.sources))
        self.cuts = np.fromiter(_cut_rows(self.starts.tolist(), seq_len, flow), np.int64)

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def places(self, rows: Array) -> Array:
        slots = self.cuts[rows, None] + np.arange(self.seq_len)  # (B, T), along the laid-out line
        records = np.searchsorted(self.starts[:-1], slots, side="right") - 1
        places = self.sources[records] + slots - self.starts[records]
        return np.where(slots < self.cuts[rows + 1, None], places, PADDING)


def _cut_rows(starts: Sequence[int], seq_len: int, flow: bool) -> Iterator[int]:
    cut, end = 0, starts[-1]
    yield cut
    while cut + seq_len < end:
        record = bisect_right(starts, cut + seq_len) - 1  # the one that a full row would cut
        is_long = starts[record + 1] - starts[record] > seq_len
        must_cut = starts[record] <= cut or (flow and is_long)
        cut = cut + seq_len if must_cut else starts[record]
        yield cut
    yield end


class TrainingBatches:
    """Shuffled passes over the corpus, one after another; step n takes the nth batch of rows."""

    def __init__(self, tokens: Tokens, seq_len: int, batch_size: int, seed: int) -> None:
        self.tokens = tokens
        self.seq_len = seq_len
        self.batch_size = batch_size
        self.seed = seed
        self._enter_pass(0, first_row=0)

    def __getitem__(self, step: int) -> Batch:
        """Steps count from 0."""
        row, end = step * self.batch_size, (step + 1) * self.batch_size
        if row < self.first_row:
            self._enter_pass(0, first_row=0)
        places = []
        while row < end:
            past = self.first_row + len(self.rows)
            if row < past:
                places.append(self.rows.places(np.arange(row, min(end, past)) - self.first_row))
                row = min(end, past)
            else:
                self._enter_pass(self.pass_number + 1, first_row=past)
        return gather(self.tokens, np.concatenate(places))

    def _enter_pass(self, number: int, first_row: int) -> None:
        self.pass_number, self.first_row = number, first_row
        random = np.random.default_rng([self.seed, number])
        self.rows: Rows
        if self.tokens.records:
            # An epoch of very many records is several passes, each over every nth record.
            parts = math.ceil(self.tokens.documents / RECORDS_PER_PASS)
            order = random.permutation(np.arange(number % parts, self.tokens.documents, parts))
            self.rows = PackedRecords(self.tokens, self.seq_len, order, flow=True)
        else:
            self.rows = TextWindows(self.tokens, self.seq_len, random)


def scoring_batches(tokens: Tokens, seq_len: int, batch_size: int) -> Iterator[Batch]:
    """Every token as a target exactly once, in consecutive windows, the last short one included."""
    if tokens.records:
        rows = PackedRecords(tokens, seq_len, np.arange(tokens.documents), flow=False)
        for first in range(0, len(rows), batch_size):
            yield gather(tokens, rows.places(np.arange(first, min(first + batch_size, len(rows)))))
        return
    end = len(tokens.ids) - 1
    for first in range(0, end, batch_size * seq_len):
        starts = np.arange(first, min(first + batch_size * seq_len, end), seq_len)
        places = starts[:, None] + np.arange(seq_len)
        # Where running text ends is no part of it, so separators go unscored.
        is_separator = np.isin(places + 1, tokens.bounds)
        batch = gather(tokens, np.where(places < end, places, PADDING))
        yield Batch(batch.inputs, np.where(is_separator, IGNORED, batch.targets), None)
