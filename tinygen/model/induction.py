"""Attention heads that are wired, before training, to copy from earlier in the context.

Text repeats itself: after "Sherlock" comes whatever came after it last time. Large models learn
this as a circuit of two heads, the *induction head*, but only after far more training than a laptop
gives. So it is written into the ordinary weights instead, and held there:

    the embedding     gives each token a fixed random *code*
    the first layer   has a head that looks one token back, and notes that token's code
    the second layer  has heads that look for a note equal to their own token's code

Those heads land just after earlier uses of the current token. What to make of that is learnt.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from tinygen.model.decoder import Block, Decoder
from tinygen.model.positions import rotary_speeds
from tinygen.model.shape import Shape

QUERY, KEY, VALUE = range(3)
QUERY_AND_KEY = slice(2)
MIN_CODE_SIZE = 8
MAX_CODE_SIZE = 16
CODE_SCALE = 2.0  # against the rest of an embedding
COPY_SCALE = 1.5  # likewise, for what the copying heads first pass on
SHARPNESS = 1.7  # the first gain of queries and keys
MIN_TURNING_SPEED = 0.02  # radians a token; slower channels cannot tell neighbours apart


def code_size(shape: Shape) -> int:
    """Even, since rotary channels come in pairs. Zero if the shape has no room for the circuit."""
    size = 2 * (min(MAX_CODE_SIZE, shape.width // 8, shape.head_size // 2) // 2)
    return size if shape.arch == "modern" and shape.layers > 1 and size >= MIN_CODE_SIZE else 0


class InductionCircuit:
    def __init__(self, decoder: Decoder, heads: int) -> None:
        self.decoder, self.heads = decoder, heads
        self.blocks = cast(list[Block], list(decoder.blocks)[:2])
        self.size = code_size(decoder.shape)
        # The last channels of the residual stream are set aside.
        self.constant = decoder.shape.width - 2 * self.size - 1
        self.code = slice(self.constant + 1, self.constant + 1 + self.size)
        self.note = slice(self.constant + 1 + self.size, None)

    @torch.no_grad()
    def wire(self, seed: int) -> None:
        if not self.heads:
            return
        embedding = self.decoder.embedding.weight
        spread = embedding.std().item()
        for weights in self._held(lambda weight: weight):
            weights.zero_()
        generator = torch.Generator().manual_seed(seed + 1)  # not the embedding's own draws again
        codes = torch.randn(len(embedding), self.size, generator=generator)
        embedding[:, self.code] = F.normalize(codes) * self.size**0.5 * CODE_SCALE * spread
        embedding[:, self.constant] = CODE_SCALE * spread
        self.decoder.get_parameter("norm.weight")[self.constant :] = 0  # they guess no token
        self._wire_looking_back(CODE_SCALE * spread)
        self._wire_matching(COPY_SCALE * spread)
        for block in self.blocks:
            block.get_parameter("attention.query_norm.weight").fill_(SHARPNESS)
            block.get_parameter("attention.key_norm.weight").fill_(SHARPNESS)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around an update, whose first few steps would otherwise sweep the circuit away."""
        weights = self._held(lambda weight: weight.detach())
        before = [each.clone() for each in weights]
        yield
        for each, values in zip(weights, before, strict=True):
            each.copy_(values)

    def drop_gradients(self) -> None:
        for gradients in self._held(lambda weight: cast(Tensor, weight.grad)):
            gradients.zero_()

    def _held(self, of: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Views of the circuit's part of the weights, or of their gradients."""
        if not self.heads:
            return []
        first, second = (self._by_head(of(block.attention.qkv.weight)) for block in self.blocks)
        writers = ("embedding.weight", "blocks.0.attention.out.weight", "blocks.0.mlp.out.weight")
        embedding, attention, mlp = (of(self.decoder.get_parameter(name)) for name in writers)
        last_gain = of(self.decoder.get_parameter("norm.weight"))
        return [
            embedding[:, self.constant :],  # the codes
            first[QUERY_AND_KEY, 0],  # looking back
            first[VALUE, 0, : self.size],  # reading the code there
            attention[self.constant :],  # noting it
            mlp[self.constant :],  # leaving the notes alone
            second[QUERY_AND_KEY, : self.heads],  # matching
            last_gain[self.constant],  # it shifts all logits alike: its gradient is mere rounding
        ]

    def _by_head(self, qkv: Tensor) -> Tensor:
        return qkv.view(3, self.decoder.shape.heads, -1, qkv.size(1))  # (3, H, D, C)

    def _wire_looking_back(self, scale: float) -> None:
        """A constant query, and as key the same turned one step on, line up at distance one."""
        attention, speeds = self.blocks[0].attention, rotary_speeds(self.decoder.shape)
        head, turning = self._by_head(attention.qkv.weight)[:, 0], speeds > MIN_TURNING_SPEED
        head[QUERY, : len(speeds), self.constant] = turning
        head[KEY, :, self.constant] = torch.cat([turning * speeds.cos(), turning * speeds.sin()])
        head[VALUE, : self.size, self.code] = torch.eye(self.size) / 2
        attention.out.weight[self.note, : self.size] = torch.eye(self.size) * 2 * scale

    def _wire_matching(self, scale: float) -> None:
        """Codes are compared in the slowest rotary channels, where distance hardly matters."""
        attention, head_size = self.blocks[1].attention, self.decoder.shape.head_size
        slowest = torch.arange(head_size).view(2, -1)[:, -self.size // 2 :].flatten()
        heads = self._by_head(attention.qkv.weight)[:, : self.heads]
        heads[QUERY, :, slowest, self.code] = torch.eye(self.size)
        heads[KEY, :, slowest, self.note] = torch.eye(self.size)
        # To begin with, each passes on its own slice of the token that it finds.
        passed = min(self.heads * head_size, self.constant)
        values = heads[VALUE].flatten(0, 1)
        values[:passed] = torch.eye(passed, self.decoder.shape.width)
        attention.out.weight[:passed, :passed] = torch.eye(passed) * scale
