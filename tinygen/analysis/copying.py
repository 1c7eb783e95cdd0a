"""How much of a sample is verbatim from the training text, found in one pass with no index.

The corpus is cut into blocks of half the shortest stretch that counts, so every such stretch holds
a whole block. Blocks that also occur in a sample are found by hash, then compared outwards, token
by token. So whatever is reported is really there.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tinygen import formatting
from tinygen.config.schema import Sampling
from tinygen.data.corpus import Corpus
from tinygen.data.kinds import Kind
from tinygen.inference.text_model import Sample, TextModel

Ids = NDArray[Any]
Hashes = NDArray[np.uint64]

STRETCH_BYTES = 50  # of text: anything shorter may well be a common phrase
STRETCH_WORDS = 64  # of a fixed vocabulary: in music, about twenty notes
NOVEL_TRIES = 20
MAX_PLACES = 32  # tried for each block, so that boilerplate cannot make the search quadratic
TOKENS_PER_SCAN = 1 << 19
SIEVE_BITS = 22
MIXER = np.uint64(0x9E3779B97F4A7C15)


class Copied(NamedTuple):
    length: int  # of the continuation, in characters, or for music in events
    copied: int  # how many of those lie in a copied stretch
    longest: str
    exact: bool | None  # whether prompt and continuation are a training record; None for text

    @property
    def share(self) -> float:
        return self.copied / max(1, self.length)

    @property
    def is_new(self) -> bool:
        return not (self.exact or self.copied)


def total_share(found: Sequence[Copied]) -> float:
    return sum(each.copied for each in found) / max(1, sum(each.length for each in found))


def describe_copying(found: Sequence[Copied], kind: Kind) -> str:
    parts = []
    if kind.is_records:
        drawn = formatting.count(len(found), kind.document)
        parts.append(f"Exact copies: {sum(bool(each.exact) for each in found):,} of {drawn}.")
    if longest := max((each.longest for each in found), key=kind.length):
        length = formatting.count(kind.length(longest), kind.unit)
        parts.append(f"Copied from training: {total_share(found):.1%} of what was drawn.")
        parts.append(f"The longest stretch is {length}: {formatting.excerpt(longest)}")
    else:
        words = formatting.count(STRETCH_WORDS, kind.unit)
        shortest = words if kind.vocabulary else f"about {STRETCH_BYTES} bytes"
        parts.append(f"Copied from training: 0%, in stretches of {shortest} or more.")
    return " ".join(parts)


class TrainingText:
    def __init__(self, corpus: Corpus) -> None:
        self.tokenizer, self.tokens, self.kind = corpus.tokenizer, corpus.train, corpus.kind
        per_byte = self.tokens.text_tokens / self.tokens.text_bytes
        shortest = STRETCH_WORDS if self.kind.vocabulary else round(STRETCH_BYTES * per_byte)
        self.shortest = max(4, shortest)
        self.block = (self.shortest + 1) // 2

    def find(self, samples: Sequence[Sample]) -> list[Copied]:
        # Encoded afresh, since a model may spell a passage in other tokens than the corpus does.
        rows = self._encoded([sample.text for sample in samples])
        hashes = [self._block_hashes(row) for row in rows]
        places = self._places(np.concatenate(hashes))
        found = []
        for sample, row, starts, exact in zip(
            samples, rows, hashes, self._exact(samples), strict=True
        ):
            if exact:
                length = self.kind.length(sample.text)
                found.append(Copied(length, length, sample.prompt + sample.text, exact))
            else:
                found.append(self._measured(row, [*self._stretches(row, starts, places)], exact))
        return found

    def _measured(self, row: Ids, stretches: list[tuple[int, int]], exact: bool | None) -> Copied:
        is_copied = np.zeros(len(row), bool)
        for start, end in stretches:
            is_copied[start:end] = True
        whole, copied = (self.tokenizer.decode(ids.tolist()) for ids in (row, row[is_copied]))
        texts = (self.tokenizer.decode(row[start:end].tolist()) for start, end in {*stretches})
        length = self.kind.length
        longest = max(sorted(texts), key=length, default="")
        return Copied(length(whole), length(copied), longest, exact)

    def _encoded(self, texts: list[str]) -> list[Ids]:
        return [np.array(ids, self.tokens.ids.dtype) for ids in self.tokenizer.encode_batch(texts)]

    def _block_hashes(self, row: Ids) -> Hashes:
        """Of the block that starts at each token."""
        is_short = len(row) < self.shortest
        return np.zeros(0, np.uint64) if is_short else _hashed(sliding_window_view(row, self.block))

    def _places(self, wanted: Hashes) -> dict[int, list[int]]:
        """Where in the corpus blocks with these hashes start."""
        places: dict[int, list[int]] = defaultdict(list)
        ids, sieve = self.tokens.ids, _Sieve(wanted)
        blocks = ids[: len(ids) - len(ids) % self.block].reshape(-1, self.block)
        step = TOKENS_PER_SCAN // self.block
        for first in range(0, len(blocks) if len(wanted) else 0, step):
            hashes = _hashed(blocks[first : first + step])
            hits = sieve.matches(hashes)
            for hit, value in zip(hits.tolist(), hashes[hits].tolist(), strict=True):
                if len(places[value]) < MAX_PLACES:
                    places[value].append((first + hit) * self.block)
            sieve.drop([value for value, each in places.items() if len(each) == MAX_PLACES])
        return places

    def _stretches(
        self, row: Ids, hashes: Hashes, places: dict[int, list[int]]
    ) -> Iterator[tuple[int, int]]:
        ids, reached = self.tokens.ids, dict[int, int]()
        for at, value in enumerate(hashes.tolist()):
            for place in places.get(value, ()):
                if at >= reached.get(place - at, 0):  # else it lies within a match already made
                    start = at - _common_length(row[:at][::-1], ids[:place][::-1])
                    end = reached[place - at] = at + _common_length(row[at:], ids[place:])
                    if end - start >= self.shortest:
                        yield start, end

    def _exact(self, samples: Sequence[Sample]) -> Sequence[bool | None]:
        if not self.kind.is_records:
            return [None] * len(samples)
        ids, bounds, separator = self.tokens.ids, self.tokens.bounds, self.tokenizer.separator
        texts = [sample.prompt + sample.text for sample in samples]
        rows = [np.pad(row, 1, constant_values=separator) for row in self._encoded(texts)]
        sieve = _Sieve(np.concatenate([_pair_hashes(row).sum(keepdims=True) for row in rows]))
        known, step = set(), max(1, TOKENS_PER_SCAN * self.tokens.documents // len(ids))
        for first in range(0, self.tokens.documents, step):
            edges = bounds[first : first + step + 1]
            pairs = _pair_hashes(ids[edges[0] : edges[-1] + 1])
            hits = sieve.matches(np.add.reduceat(pairs, edges[:-1] - edges[0]))
            spans = zip(edges[hits].tolist(), edges[hits + 1].tolist(), strict=True)
            known |= {ids[start : end + 1].tobytes() for start, end in spans}
        return [row.tobytes() in known for row in rows]


def redraw_copies(
    drawn: Sequence[tuple[Sample, Copied]],
    model: TextModel,
    sampling: Sampling,
    text: TrainingText,
    seeds: np.random.Generator,
) -> list[tuple[Sample, Copied]]:
    """Where no try is new, the least copied one is kept. One `seeds` serves all of a command's
    batches, so that they do not redraw the same samples."""
    best, retries = list(drawn), 0 if sampling.is_greedy else NOVEL_TRIES - 1
    for seed in seeds.integers(2**63, size=retries).tolist():
        stale = [place for place, (_, copied) in enumerate(best) if not copied.is_new]
        if not stale:
            break
        prompts = [best[place][0].prompt for place in stale]
        samples = [*model.samples(prompts, sampling.model_copy(update={"seed": seed}))]
        for place, sample, copied in zip(stale, samples, text.find(samples), strict=True):
            if _debt(copied) < _debt(best[place][1]):
                best[place] = sample, copied
    return best


def _debt(copied: Copied) -> tuple[bool, float]:
    return bool(copied.exact), copied.share


class _Sieve:
    """A set of hashes. A table of their top bits turns away nearly all others at one look."""

    def __init__(self, wanted: Hashes) -> None:
        self.wanted = np.unique(wanted)
        self.table = np.zeros(1 << SIEVE_BITS, bool)
        self.table[wanted >> (64 - SIEVE_BITS)] = True

    def matches(self, hashes: Hashes) -> NDArray[np.intp]:
        likely = self.table[(hashes >> (64 - SIEVE_BITS)).view(np.int64)].nonzero()[0]
        return likely[np.isin(hashes[likely], self.wanted)]

    def drop(self, values: list[int]) -> None:
        self.wanted = np.setdiff1d(self.wanted, np.array(values, np.uint64))


def _hashed(blocks: Ids) -> Hashes:
    """(N, block) to (N,). Products wrap around at 64 bits."""
    hashes: Hashes = blocks @ np.full(blocks.shape[1], MIXER).cumprod()
    return hashes


def _pair_hashes(ids: Ids) -> Hashes:
    """Their sum over a record depends on its tokens and on which follows which."""
    mixed: Hashes = (ids[:-1].astype(np.uint64) << 32 | ids[1:]) * MIXER
    return mixed * (mixed >> 29)


def _common_length(a: Ids, b: Ids) -> int:
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())
