"""Parts of documents, known by where they lie, and which side of the split each is on."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from tinygen.data.tokens import chunks_of, last_safe_cut


class Excerpt(NamedTuple):
    document: int  # its number in the corpus
    start: int  # in characters
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def part(self, start: int, end: int) -> "Excerpt":
        return Excerpt(self.document, self.start + start, self.text[start:end])


class Side(IntEnum):
    TRAIN = 0
    HELD_OUT = 1
    LEFT_OUT = 2


class Span(NamedTuple):
    start: int
    end: int
    side: Side


class Sides:
    """Which side each part of a corpus is on, without its text. All begins in training."""

    def __init__(self, documents: int) -> None:
        self.whole = bytearray(documents)  # a Side for each document
        self.spans: dict[int, list[Span]] = {}  # for those that are divided, in order

    def move(self, excerpts: Iterable[Excerpt], side: Side) -> None:
        """Out of training. Excerpts that touch or overlap become one span."""
        added = defaultdict(list)
        for excerpt in excerpts:
            added[excerpt.document].append(Span(excerpt.start, excerpt.end, side))
        for document, spans in added.items():
            joined: list[Span] = []
            for span in sorted(self.spans.get(document, []) + spans):
                if joined and joined[-1].side is span.side and span.start <= joined[-1].end:
                    joined[-1] = joined[-1]._replace(end=max(span.end, joined[-1].end))
                else:
                    joined.append(span)
            self.spans[document] = joined

    def divide(self, excerpt: Excerpt) -> Iterator[tuple[Side, Excerpt]]:
        """Its parts, each with the side that it is on."""
        spans, done = self.spans.get(excerpt.document, []), 0
        rest = Side(self.whole[excerpt.document])
        for index in range(bisect_right(spans, excerpt.start, key=lambda s: s.end), len(spans)):
            start, end, side = spans[index]
            if start >= excerpt.end:
                break
            if start - excerpt.start > done:
                yield rest, excerpt.part(done, start - excerpt.start)
            done = end - excerpt.start
            yield side, excerpt.part(max(0, start - excerpt.start), done)
        if done < len(excerpt.text):
            yield rest, excerpt.part(done, len(excerpt.text))

    def in_training(self, excerpts: Iterable[Excerpt]) -> Iterator[Excerpt]:
        for excerpt in excerpts:
            if excerpt.document in self.spans:
                yield from (part for side, part in self.divide(excerpt) if side is Side.TRAIN)
            elif not self.whole[excerpt.document]:
                yield excerpt


def excerpts_of(document: int, blocks: Iterable[str]) -> Iterator[Excerpt]:
    start = 0
    for chunk in chunks_of(blocks):
        yield Excerpt(document, start, chunk.text)
        start += len(chunk.text)


def between(excerpts: Iterable[Excerpt], edges: list[int], slack: int) -> Iterator[Excerpt]:
    """The text from the first edge to the second, from the third to the fourth, and so on, or to
    the end. An edge moves back by up to `slack` characters, to fall between words."""
    passed = 0
    parts: list[Excerpt] = []
    for excerpt in excerpts:
        start = 0
        while passed < len(edges) and edges[passed] < excerpt.end:
            edge = edges[passed] - excerpt.start
            cut = last_safe_cut(excerpt.text, max(start, edge - slack), edge)
            if passed % 2:
                yield _joined([*parts, excerpt.part(start, cut)])
            passed, parts, start = passed + 1, [], cut
        if passed % 2:
            parts.append(excerpt.part(start, len(excerpt.text)))
    if parts:
        yield _joined(parts)


def _joined(parts: list[Excerpt]) -> Excerpt:
    return parts[0]._replace(text="".join(part.text for part in parts))


def in_even_parts(stretch: Excerpt, size: int) -> Iterator[Excerpt]:
    """Of about `size` characters or more, with no short one left over."""
    length = len(stretch.text)
    count = max(1, length // size)
    edges = (n * length // count for n in range(1, count))
    cuts = [last_safe_cut(stretch.text, edge - size // 10, edge) for edge in edges]
    return (stretch.part(start, end) for start, end in pairwise([0, *cuts, length]) if start < end)
