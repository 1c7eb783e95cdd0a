"""Finds where training text repeats a long passage of held-out text, exactly or nearly.

Texts are compared as their letters: UTF-8 bytes, without case or spacing. A shingle is a short run
of letters. The held-out text's shingles are indexed, and every eighth one of the training text is
looked up. A repeat is a window in which many are found, in the held-out text's own order. So a
changed word costs only the shingles that touch it, and stock phrases in another order do not count.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tinygen.data.excerpts import Excerpt
from tinygen.data.tokens import CHUNK_CHARS, last_safe_cut

Hashes = NDArray[np.uint64]
Places = NDArray[Any]
Mask = NDArray[np.bool_]

PASSAGE = 200  # letters, or about 45 words: a shorter repeat is an ordinary one
STRIDE = 8  # letters between lookups, which is one 64-bit word
SHORT, LONG = 24, 96  # letters in a shingle. In formulaic text, only long ones are distinctive.
WINDOW = 48  # found shingles, of which ENOUGH must agree
ENOUGH = (PASSAGE - SHORT) // STRIDE
TELLING = 12  # are enough in a short record, or against text that is known to be repeated
REACH = 700  # letters that a window may span
DRIFT = 24  # letters by which edits may shift one text against the other, plus one in sixteen
TEMPLATE_REACH = 4000  # letters
STOCK_RECORDS = 10  # fewer that share a passage are taken for drafts of one another
MAX_SHINGLES = 2_000_000  # a longer text is indexed more thinly, so that memory is bounded
BATCH_CHARS = 1 << 17
MIXER = np.uint64(0x9E3779B97F4A7C15)
MISSING = -1
NO_HASHES = np.empty(0, np.uint64)


def letters(text: str) -> bytes:
    return text.casefold().encode().translate(None, b" \t\n\r\f\v")


def stock_shingles(records: Iterable[str]) -> Hashes:
    """Those that many of these records open with, such as a system prompt's. The held-out records
    may be too few to show that."""
    openings = dict.fromkeys(letters(record[:TEMPLATE_REACH]) for record in records)
    own = [np.unique(_shingles(text, 1)) for text in openings if len(text) >= PASSAGE]
    hashes, counts = np.unique(np.concatenate([NO_HASHES, *own]), return_counts=True)
    return hashes[counts >= max(3, min(STOCK_RECORDS, len(own) // 2 + 1))]


class PassageIndex:
    """Of held-out excerpts, which are `size` bytes in all. It ignores the `stock` shingles."""

    def __init__(
        self, excerpts: Iterable[Excerpt], size: int, is_records: bool, stock: Hashes
    ) -> None:
        self.is_records = is_records
        self.step = -(-size // MAX_SHINGLES) | 1  # odd, so that it keeps meeting the stride
        short, long = [NO_HASHES], [NO_HASHES]
        starts, breaks, length, last_end = [], [], 0, None
        for batch in _batches(excerpts, overlap=False):
            spelled = [letters(excerpt.text) for excerpt in batch]
            for kept, hashes in zip((short, long), _shingles(b"".join(spelled), 1), strict=True):
                kept.append(hashes[-length % self.step :: self.step].copy())
            for excerpt, text in zip(batch, spelled, strict=True):
                starts.append(length // self.step)
                if (excerpt.document, excerpt.start) != last_end:
                    breaks.append(starts[-1])
                length, last_end = length + len(text), (excerpt.document, excerpt.end)
        self.starts = np.array([*starts, length // self.step])
        both = np.concatenate(short), np.concatenate(long)
        self.stock = np.concatenate([stock, *(self._templates(each, breaks) for each in both)])
        self.short, self.long = (_ShingleTable(each, np.isin(each, self.stock)) for each in both)
        self.enough = ENOUGH  # shingles, for a repeat
        if not is_records:  # a held-out tail of a few lines has no room for a whole passage
            self.enough = max(6, min(self.enough, length // STRIDE * 2 // 5))

    def look_harder(self) -> None:
        """For excerpts that are known to be repeated, so that no heavily edited copy slips by."""
        self.enough = min(self.enough, TELLING)

    def repeats(self, training: Iterable[Excerpt]) -> Iterator[tuple[Excerpt, bool]]:
        """What must leave this text for it to repeat nothing, and whether that is a whole record.
        The results may overlap."""
        for excerpt, offsets, _ in self._matches(training):
            if self._goes_whole(excerpt):
                yield excerpt, True
            else:
                yield from ((passage, False) for passage in self._passages(excerpt, offsets))

    def costs(self, training: Iterable[Excerpt]) -> list[int]:
        """For each indexed excerpt, about how many characters of this text repeat it."""
        tally = np.zeros(len(self.short.hashes) + 1)  # the last is for MISSING
        for excerpt, offsets, places in self._matches(training):
            gaps = np.diff(offsets)
            share = (gaps[gaps <= PASSAGE].sum() + STRIDE) / len(letters(excerpt.text))
            lost = len(excerpt.text) * (1 if self._goes_whole(excerpt) else share)
            np.add.at(tally, places, lost / len(places))
        # Only a shingle's first place is tallied. A later copy has the same cost, told by its
        # long shingles, since short ones recur by chance.
        tally = np.maximum(tally[:-1], tally[self.long.find(self.long.hashes)])
        return [int(cost) for cost in np.diff(np.append(0, tally.cumsum())[self.starts])]

    def _goes_whole(self, excerpt: Excerpt) -> bool:
        """A record with a hole in it would be a bad example, unless it is very long."""
        return self.is_records and not excerpt.start and len(excerpt.text) < CHUNK_CHARS // 2

    def _templates(self, hashes: Hashes, breaks: list[int]) -> Hashes:
        """Shingles that keep coming back with other text between, as a log's wording or a system
        prompt does. Fresh text would have them too, so knowing them flatters no score."""
        order = np.argsort(hashes, kind="stable")
        thrice = np.flatnonzero(hashes[order[:-2]] == hashes[order[2:]])
        first, second, third = order[thrice], order[thrice + 1], order[thrice + 2]
        sums = hashes.cumsum()
        is_template = sums[second] - sums[first] != sums[third] - sums[second]
        stretches = np.searchsorted(breaks, [first, second, third], side="right")
        if self.is_records:
            is_template &= (stretches[0] < stretches[1]) & (stretches[1] < stretches[2])
        else:
            is_template &= (stretches[0] == stretches[2]) & (third - first <= TEMPLATE_REACH)
        return np.unique(hashes[first[is_template]])

    def _matches(self, training: Iterable[Excerpt]) -> Iterator[tuple[Excerpt, Places, Places]]:
        """Each excerpt with repeated shingles, where in its letters they are, and their places."""
        for batch in _batches(training, overlap=True):
            spelled = [letters(excerpt.text) for excerpt in batch]
            starts = np.cumsum([0, *map(len, spelled)])
            is_whole = np.array([self._goes_whole(excerpt) for excerpt in batch])
            offsets, places = self._repeated_shingles(b"".join(spelled), starts, is_whole)
            cuts = np.searchsorted(offsets, starts)
            for index in np.flatnonzero(np.diff(cuts)):
                own = slice(cuts[index], cuts[index + 1])
                yield batch[index], offsets[own] - starts[index], places[own]

    def _repeated_shingles(
        self, text: bytes, starts: Places, is_whole: Mask
    ) -> tuple[Places, Places]:
        """Their offsets in `text`, whose excerpts begin at `starts`, and their indexed places."""
        short, long = _shingles(text, STRIDE)
        by_long = self.long.find(long)
        places = np.where(by_long == MISSING, self.short.find(short), by_long)
        found = np.flatnonzero(places != MISSING)
        places, offsets = places[found], (STRIDE * found).astype(np.int32)

        # A record is judged alone, and a short one need only be repeated in large part.
        owners = np.searchsorted(starts, offsets, side="right") - 1
        ends = np.minimum(
            offsets + REACH * self.step, np.where(is_whole, starts[1:], len(text))[owners]
        )
        for_records = np.clip(np.diff(starts) // STRIDE // 3, TELLING, ENOUGH)
        enough = np.where(is_whole, for_records, self.enough)[owners]

        def windows(values: Places, padding: int) -> Places:
            """(N,) to (N, WINDOW): each found shingle, and those found after it."""
            padded = np.append(values, np.full(WINDOW, padding, values.dtype))
            return sliding_window_view(padded, WINDOW)[:-1]

        later = windows(offsets, len(text))
        rows = np.flatnonzero(later[np.arange(len(found)), enough - 1] < ends)[::2]
        later, shifts = later[rows], windows(places * self.step - offsets, 0)[rows]
        agrees = abs(shifts - shifts[:, :1]) <= DRIFT + (later - later[:, :1]) // 16
        agrees |= windows(by_long[found] != MISSING, False)[rows]  # these count in any order
        agrees &= later < ends[rows, None]
        is_repeat = agrees.sum(axis=1) >= enough[rows]
        row, column = np.nonzero(agrees[is_repeat])
        repeated = np.bincount(rows[is_repeat][row] + column).nonzero()[0]
        return offsets[repeated], places[repeated]

    def _passages(self, excerpt: Excerpt, offsets: Places) -> Iterator[Excerpt]:
        """From shingles to whole words, leaving no scraps between them or at the edges."""
        text, gap = excerpt.text, PASSAGE * self.step
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        ends = _letter_counts().take(codes, mode="clip").cumsum()  # of each character, in letters
        for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > gap) + 1):
            margin = SHORT * self.step
            start, end = np.searchsorted(ends, [run[0] - margin, run[-1] + SHORT + margin]).tolist()
            yield excerpt.part(
                0 if start < gap // 2 else last_safe_cut(text, start - SHORT, start),
                len(text) if end > len(text) - gap // 2 else last_safe_cut(text, end, end + SHORT),
            )


class _ShingleTable:
    """From a shingle's hash to its first place. A few are lost to collisions, and not missed."""

    def __init__(self, hashes: Hashes, is_ignored: Mask) -> None:
        self.hashes = hashes
        bits = min(len(hashes).bit_length() + 3, MAX_SHINGLES.bit_length() + 2)
        self.shift = np.uint64(64 - bits)
        self.places = np.full(1 << bits, MISSING, np.int32)
        kept = np.flatnonzero(~is_ignored)
        slots, first = np.unique(hashes[kept] >> self.shift, return_index=True)
        self.places[slots] = kept[first]

    def find(self, hashes: Hashes) -> Places:
        places = self.places.take((hashes >> self.shift).view(np.int64))
        filled = np.flatnonzero(places != MISSING)
        places[filled[self.hashes[places[filled]] != hashes[filled]]] = MISSING
        return places


def _shingles(text: bytes, stride: int) -> tuple[Hashes, Hashes]:
    """The hashes of the short and of the long shingle at every `stride` letters."""

    def joined(hashes: Hashes, width: int, count: int) -> Hashes:
        """Of `count` adjacent runs, each of `width` letters."""
        lag = width // stride
        total = np.zeros(len(hashes) - (count - 1) * lag, np.uint64)
        for start in range(0, count * lag, lag):
            total = (total + hashes[start : start + len(total)]) * MIXER
        return total ^ total >> np.uint64(32)

    count = -(-len(text) // stride)
    padded = text + bytes(LONG + STRIDE)
    words: Hashes = np.ndarray(count + (LONG - STRIDE) // stride, "<u8", padded, strides=(stride,))
    short = joined(words, STRIDE, SHORT // STRIDE)
    return short[:count], joined(short, SHORT, LONG // SHORT)


def _batches(excerpts: Iterable[Excerpt], overlap: bool) -> Iterator[list[Excerpt]]:
    """With `overlap`, each begins with the end of the last, so that no passage is cut."""
    batch: list[Excerpt] = []
    size = 0
    for excerpt in excerpts:
        if size >= BATCH_CHARS:
            yield batch
            batch, size = batch[-1:] if overlap else [], 0
        batch.append(excerpt)
        size += len(excerpt.text)
    if batch:
        yield batch


@cache
def _letter_counts() -> NDArray[np.uint8]:
    """By code point. The last entry stands for all that lie beyond it."""
    plane = (chr(code) for code in range(0x10001))
    return np.array([len(letters(c)) if not "\ud800" <= c <= "\udfff" else 0 for c in plane], "u1")
