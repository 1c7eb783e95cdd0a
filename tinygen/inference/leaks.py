"""Finds out whether any position sees its future: change the later tokens, and watch the earlier.

It knows nothing of masks. It runs the decoder as everything else does, and only listens in.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from tinygen import phrases
from tinygen.config.schema import Precision
from tinygen.model.decoder import Decoder
from tinygen.model.devices import DTYPES, computing_in

GPU_ROUNDINGS = 8


class Leak(NamedTuple):
    stage: int  # a layer, from 1; or one past the last, for the logits
    layers: int
    reach: int  # how many tokens ahead

    def __str__(self) -> str:
        where = f"layer {self.stage}" if self.stage <= self.layers else "the output"
        return f"{where} sees {phrases.count(self.reach, 'token')} ahead"


def find_leak(
    decoder: Decoder, ids: Tensor, cuts: Iterable[int], precision: Precision
) -> Leak | None:
    """For each cut, every token of the (1, T) ids from there on is replaced."""
    expected, leaks = stages(decoder, ids, None, precision), []
    for cut in cuts:
        altered = torch.cat([ids[:, :cut], other_tokens(ids[:, cut:], decoder)], dim=1)
        pairs = zip(expected, stages(decoder, altered, None, precision), strict=True)
        for stage, (before, after) in enumerate(pairs, start=1):
            if len(moved := changed(before[:cut], after[:cut], precision).nonzero()):
                leaks.append(Leak(stage, decoder.shape.layers, reach=cut - int(moved[0])))
                break  # later layers would only inherit it
    return min(leaks, key=lambda leak: (leak.stage, -leak.reach), default=None)


@torch.inference_mode()
def stages(
    decoder: Decoder, ids: Tensor, segments: Tensor | None, precision: Precision
) -> list[Tensor]:
    """Of one row: each block's (T, C) output, and then the (T, V) logits."""
    outputs: list[Tensor] = []
    with ExitStack() as stack, computing_in(precision, decoder.device.type):
        for block in decoder.blocks:
            stack.enter_context(block.register_forward_hook(lambda _, __, x: outputs.append(x[0])))
        logits = decoder(ids, segments)
    return [*outputs, logits[0]]


def changed(before: Tensor, after: Tensor, precision: Precision) -> Tensor:
    """(T,): which positions differ. A hidden key's weight is exactly zero, so a CPU must repeat
    every bit. A GPU's kernels may round a row in a way that depends on its neighbours."""
    roundings = 0 if before.is_cpu else GPU_ROUNDINGS
    slack = roundings * torch.finfo(DTYPES[precision]).eps * before.abs().amax(-1, keepdim=True)
    return ~((before - after).abs() <= slack).all(dim=-1)  # NaN counts as a change


def other_tokens(ids: Tensor, decoder: Decoder) -> Tensor:
    vocab_size = decoder.shape.vocab_size
    return (ids + vocab_size // 2) % vocab_size
