"""The decoder-only transformer: embed, a stack of blocks, and scores for the next token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tinygen.model import masks
from tinygen.model.attention import CausalSelfAttention
from tinygen.model.cache import LayerCache
from tinygen.model.dropout import drop_out
from tinygen.model.norms import RMSNorm
from tinygen.model.positions import LearntPositions, RotaryPositions, Rotation
from tinygen.model.shape import NORM_EPSILON, Shape


class SwiGLU(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.up = nn.Linear(shape.width, 2 * shape.mlp_width, bias=False)
        self.out = nn.Linear(shape.mlp_width, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        output: Tensor = self.out(F.silu(gate) * value)
        return output


class GeluMLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.up = nn.Linear(shape.width, shape.mlp_width)
        self.out = nn.Linear(shape.mlp_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.out(F.gelu(self.up(x), approximate="tanh"))
        return output


PARTS = {  # norm, MLP, positions
    "modern": (RMSNorm, SwiGLU, RotaryPositions),
    "gpt2": (nn.LayerNorm, GeluMLP, LearntPositions),
}


class Block(nn.Module):
    def __init__(self, shape: Shape, triangle: Tensor, dropout: float) -> None:
        super().__init__()
        norm, mlp, _ = PARTS[shape.arch]
        self.attention_norm = norm(shape.width, eps=NORM_EPSILON)
        self.attention = CausalSelfAttention(shape, triangle)
        self.mlp_norm = norm(shape.width, eps=NORM_EPSILON)
        self.mlp = mlp(shape)
        self.dropout = dropout

    def forward(
        self,
        x: Tensor,
        mask: masks.Mask,
        rotate: Rotation,
        cache: LayerCache | None,
        weights: list[Tensor] | None,
    ) -> Tensor:
        rate = self.dropout if self.training else 0
        x = x + drop_out(self.attention(self.attention_norm(x), mask, rotate, cache, weights), rate)
        return x + drop_out(self.mlp(self.mlp_norm(x)), rate)


class Decoder(nn.Module):
    tril: Tensor

    def __init__(self, shape: Shape, dropout: float = 0.0) -> None:
        super().__init__()
        norm, _, positions = PARTS[shape.arch]
        self.shape = shape
        self.register_buffer("tril", masks.causal_triangle(shape.seq_len), persistent=False)
        self.embedding = nn.Embedding(shape.vocab_size, shape.width)
        self.positions = positions(shape)
        self.dropout = dropout
        self.blocks = nn.ModuleList(Block(shape, self.tril, dropout) for _ in range(shape.layers))
        self.norm = norm(shape.width, eps=NORM_EPSILON)

    def forward(
        self,
        ids: Tensor,
        segments: Tensor | None = None,
        cache: list[LayerCache] | None = None,
        weights: list[Tensor] | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """(B, T) ids to (B, T, V) logits, where position t scores the token after it.

        segments:  (B, S), over the cached positions and the new ones; see `masks`.
        weights:   a list to receive each layer's (B, H, T, S) attention weights.
        last_only: give (B, 1, V), which is all that generation needs.
        """
        x = self.states(ids, segments, cache, weights)
        return F.linear(x[:, -1:] if last_only else x, self.embedding.weight)  # tied weights

    def states(
        self,
        ids: Tensor,
        segments: Tensor | None = None,
        cache: list[LayerCache] | None = None,
        weights: list[Tensor] | None = None,
    ) -> Tensor:
        """(B, T, C): what each position expects next. A logit is its match with an embedding."""
        queries = ids.size(1)
        keys = queries + (cache[0].length if cache else 0)
        mask = masks.Mask.build(self.tril, queries, keys, segments)
        positions = masks.positions(segments, queries, keys, ids.device)

        x, rotate = self.positions(self.embedding(ids), positions)  # (B, T, C)
        x = drop_out(x, self.dropout if self.training else 0)
        for layer, block in enumerate(self.blocks):
            x = block(x, mask, rotate, cache[layer] if cache else None, weights)
        output: Tensor = self.norm(x)
        return output

    @property
    def device(self) -> torch.device:
        return self.tril.device

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache(self.shape.seq_len) for _ in self.blocks]

    def initialise(self, seed: int) -> None:
        """Blocks start as the identity, which lets training begin at a high rate."""
        generator = torch.Generator().manual_seed(seed)
        # With tied embeddings, a token's first logit for itself is width x std. Keep that small.
        embedding_std = min(0.05, 8 / self.shape.width)
        for name, weight in self.named_parameters():
            if name.endswith(("out.weight", "bias")):
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                std = 0.5 * self.shape.width**-0.5 if "blocks" in name else embedding_std
                nn.init.normal_(weight, std=std, generator=generator)
