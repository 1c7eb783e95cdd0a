"""Causal self-attention, for every architecture, head count and kind of data."""

import math

from torch import Tensor, nn
from torch.nn import functional as F

from tinygen.model.cache import LayerCache
from tinygen.model.masks import Mask
from tinygen.model.norms import RMSNorm
from tinygen.model.positions import Rotation
from tinygen.model.shape import NORM_EPSILON, Shape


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
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)  # each (B, T, H, D)
        q, k = rotate(self.query_norm(q)), rotate(self.key_norm(k))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # each (B, H, T, D)
        if cache is not None:
            k, v = cache.extend(k, v)  # each (B, H, S, D)

        if weights is None:
            mixed = F.scaled_dot_product_attention(
                q, k, v, attn_mask=mask.fused, is_causal=mask.is_plain_triangle
            )
        else:
            weights.append(self.explicit_weights(q, k, mask))
            mixed = weights[-1] @ v
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))  # (B, T, C)
        return output

    def explicit_weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """What the fused kernel computes without ever storing it."""
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))  # (B, H, T, S)
        # exp(-inf) is exactly zero, so the visible keys share all of the weight.
        scores = scores.masked_fill(~mask.visible(self.tril), -math.inf)
        return scores.softmax(dim=-1)
