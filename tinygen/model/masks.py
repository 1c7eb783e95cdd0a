"""Who may attend to whom. Every mask in tinygen is built here.

A query sees a key if the key is not in its future, and both lie in the same *segment*. Segments
cover everything besides causality: each record packed into a row is one, and so is a row's padding.
Since padding sees itself, no row of a mask is empty, and softmax never divides by zero.

With a cache, the T queries are the last T of the S keys.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


def causal_triangle(size: int) -> Tensor:
    """(size, size): row t is true for columns 0 to t."""
    return torch.tril(torch.ones(size, size, dtype=torch.bool))


def left_padding(lengths: list[int], size: int) -> Tensor:
    """(B, size) segments for rows of these lengths that all end in the same column."""
    starts = max(lengths) - torch.tensor(lengths)
    return (torch.arange(size) >= starts[:, None]).long()


def positions(segments: Tensor | None, queries: int, keys: int, device: torch.device) -> Tensor:
    """(B or 1, T): how far each query is into its segment."""
    if segments is None:
        return torch.arange(keys - queries, keys, device=device)[None]
    columns = torch.arange(keys, device=device)  # (S,)
    opens = segments != segments.roll(1, dims=1)  # (B, S)
    return (columns - (columns * opens).cummax(dim=1).values)[:, -queries:]


@dataclass(frozen=True)
class Mask:
    """One pass's mask, made once and shared by every layer."""

    queries: int
    keys: int
    same_segment: Tensor | None  # (B, 1, T, S), or None if each row is one segment
    fused: Tensor | None  # the whole mask, or None where the fused kernel needs no tensor

    @classmethod
    def build(cls, triangle: Tensor, queries: int, keys: int, segments: Tensor | None) -> "Mask":
        same_segment = None
        if segments is not None:
            same_segment = segments[:, None, -queries:, None] == segments[:, None, None, :]
        mask = cls(queries, keys, same_segment, fused=None)
        # The kernel's own triangle is right only when it is square. A lone query sees every key.
        if segments is None and queries in (1, keys):
            return mask
        return cls(queries, keys, same_segment, fused=mask.visible(triangle))

    @property
    def is_plain_triangle(self) -> bool:
        return self.fused is None and self.queries > 1

    def visible(self, triangle: Tensor) -> Tensor:
        """(T, S) or (B, 1, T, S): true where the query may see the key."""
        past = triangle[self.keys - self.queries : self.keys, : self.keys]
        return past if self.same_segment is None else past & self.same_segment
