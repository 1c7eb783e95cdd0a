"""The two ways of telling the model where a token is. Each takes the embedded tokens and their
positions, and returns the first hidden state and the rotation for queries and keys."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tinygen.model.shape import Shape

Rotation = Callable[[Tensor], Tensor]


class LearntPositions(nn.Module):
    """GPT-2's: add one learnt vector for each position."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.table = nn.Embedding(shape.seq_len, shape.width)

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        return x + self.table(positions), lambda heads: heads


class RotaryPositions(nn.Module):
    """RoPE: turn queries and keys by position, so that their product depends on distance alone."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        angles = torch.arange(shape.seq_len)[:, None] * rotary_speeds(shape)  # (seq_len, D / 2)
        cos, sin = angles.cos(), angles.sin()
        self.register_buffer("cos", torch.cat([cos, cos], dim=-1), persistent=False)
        self.register_buffer("sin", torch.cat([-sin, sin], dim=-1), persistent=False)

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        rows = positions[:, None]  # (B, 1, T), so that all heads turn alike
        return x, partial(_rotate, cos=self.cos[rows], sin=self.sin[rows])


def rotary_speeds(shape: Shape) -> Tensor:
    """(D / 2,): radians a token for each pair of channels, from one down to nearly nothing."""
    speeds: Tensor = shape.rotary_base ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
    return speeds


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """(B, H, T, D): channel i and channel i + D / 2 turn together, as a point in a plane."""
    partners = heads.roll(heads.size(-1) // 2, dims=-1)
    return (heads * cos.type_as(heads)).addcmul_(partners, sin.type_as(heads))
