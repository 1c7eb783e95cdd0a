"""Dropout that is cheap on a CPU too."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tinygen.model.devices import is_eager_on_cpu


def drop_out(x: Tensor, rate: float) -> Tensor:
    """On a CPU, torch draws a number for each element, on one core, which can take a fifth of a
    step. Here one 64-bit draw serves four elements."""
    if not rate:
        return x
    if not is_eager_on_cpu(x):
        return F.dropout(x, rate)
    draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    shares = draws.view(torch.int16)[: x.numel()].view(x.shape)  # from -2^15 up to 2^15
    kept = shares >= int(rate * 2**16) - 2**15
    return x * kept.to(x.dtype).mul_(1 / (1 - rate))
