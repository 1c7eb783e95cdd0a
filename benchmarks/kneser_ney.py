"""An interpolated Kneser-Ney n-gram model, with Chen and Goodman's three discounts an order."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

Gram = tuple[int, ...]
START = -1


class KneserNey:
    def __init__(self, documents: Sequence[list[int]], vocab_size: int, order: int = 5) -> None:
        """Each document ends in its end token, which is predicted like any other."""
        self.vocab_size, self.order = vocab_size, order
        self.counts = [Counter(gram for each in documents for gram in self._grams(each))]
        while len(self.counts) < order:  # a shorter gram counts the contexts that it follows
            self.counts.insert(0, Counter(gram[1:] for gram in self.counts[0]))
        self.discounts = [_discounts(counts) for counts in self.counts]
        self.totals: Counter[Gram] = Counter()
        self.spare: dict[Gram, float] = defaultdict(float)
        for counts, discounts in zip(self.counts, self.discounts, strict=True):
            for gram, count in counts.items():
                self.totals[gram[:-1]] += count
                self.spare[gram[:-1]] += discounts[min(count, 3)]

    def chance(self, gram: Gram) -> float:
        chance = 1 / self.vocab_size
        for size, (counts, discounts) in enumerate(
            zip(self.counts, self.discounts, strict=True), 1
        ):
            count, context = counts[gram[-size:]], gram[-size:-1]
            if total := self.totals[context]:
                chance = (count - discounts[min(count, 3)] + self.spare[context] * chance) / total
        return chance

    def loss(self, documents: Sequence[list[int]]) -> float:
        """Nats per token."""
        nats = [-math.log(self.chance(gram)) for each in documents for gram in self._grams(each)]
        return sum(nats) / len(nats)

    def _grams(self, document: list[int]) -> Iterator[Gram]:
        padded = [START] * (self.order - 1) + document
        return zip(*(padded[offset:] for offset in range(self.order)), strict=False)


def _discounts(counts: Counter[Gram]) -> list[float]:
    """For grams seen never, once, twice, and more often."""
    seen = Counter(counts.values())
    if not all(seen[times] for times in (1, 2, 3, 4)):
        return [0, 0.5, 1, 1.5]
    ratio = seen[1] / (seen[1] + 2 * seen[2])
    return [0, *(max(0.1, n - (n + 1) * ratio * seen[n + 1] / seen[n]) for n in (1, 2, 3))]
