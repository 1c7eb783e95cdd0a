"""Causal self-attention, for every architecture, head count and kind of data."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tinygen.model.cache import LayerCache
from tinygen.model.masks import Mask
from tinygen.model.norms import RMSNorm
from tinygen.model.positions import Rotation
from tinygen.model.shape import NORM_EPSILON, Shape

BAND_QUERIES = 256
MAX_BANDED_KEYS = 2048  # bands keep a weight for every query and each key that it sees


class CausalSelfAttention(nn.Module):
    """Each position mixes the values of the positions up to and including itself.

    Since no position sees the token it must predict, one pass trains all of them at once.
    """

    tril: Tensor

    def __init__(self, shape: Shape, triangle: Tensor) -> None:
        super().__init__()
        modern = shape.arch == "modern"
        head_norm = RMSNorm if modern else nn.Identity
        self.heads = shape.heads
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=not modern)
        self.query_norm = head_norm(shape.head_size, eps=NORM_EPSILON)
        self.key_norm = head_norm(shape.head_size, eps=NORM_EPSILON)
        self.out = nn.Linear(shape.width, shape.width, bias=not modern)
        # A buffer follows the model to its device, yet is neither learnt nor saved.
        self.register_buffer("tril", triangle, persistent=False)

    def forward(
        self,
        x: Tensor,
        mask: Mask,
        rotate: Rotation,
        cache: LayerCache | None = None,
        weights: list[Tensor] | None = None,
    ) -> Tensor:
        """Given a `weights` list, take the explicit path and append the attention weights to it."""
        q, k, v = self.project(x, rotate)
        if cache is not None:
            k, v = cache.extend(k, v)  # each (B, H, S, D)

        if weights is not None:
            weights.append(self.explicit_weights(q, k, mask))
            mixed = weights[-1] @ v
        elif v.is_cpu and v.dtype == torch.bfloat16 and mask.keys <= MAX_BANDED_KEYS:
            mixed = _in_bands(q, k, v, mask.visible(self.tril))
        else:
            mixed = F.scaled_dot_product_attention(
                q, k, v, attn_mask=mask.fused, is_causal=mask.is_plain_triangle
            )
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))  # (B, T, C)
        return output

    def project(self, x: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values."""
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1))  # (B, T, 3, H, D)
        q, k, v = heads.permute(2, 0, 3, 1, 4).contiguous().unbind()  # each (B, H, T, D)
        return rotate(self.query_norm(q)), rotate(self.key_norm(k)), v

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))  # (B, H, T, S)

    def explicit_weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """What the fused kernel computes without ever storing it."""
        # exp(-inf) is exactly zero, so the visible keys share all of the weight.
        scores = self.scores(q, k).masked_fill(~mask.visible(self.tril), -math.inf)
        return scores.softmax(dim=-1)


def _in_bands(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """For bf16 on a CPU, where the fused kernel's backward pass is several times slower than this.

    Each band of queries leaves out the keys after its last, which are masked in any case.
    """
    penalty = torch.where(visible, 0, -math.inf).to(v.dtype)  # adding is quicker than filling
    bands = (q / math.sqrt(q.size(-1))).split(BAND_QUERIES, dim=2)
    mixed, end = [], k.size(2) - q.size(2)
    for band, penalties in zip(bands, penalty.split(BAND_QUERIES, dim=-2), strict=True):
        end += band.size(2)
        scores = (band @ k[:, :, :end].mT).add_(penalties[..., :end])
        mixed.append(scores.softmax(dim=-1) @ v[:, :, :end])
    return torch.cat(mixed, dim=2)
