"""The training loss: the nats of every next token, from one masked pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tinygen.corpus.batches import IGNORED
from tinygen.model.decoder import Decoder
from tinygen.model.devices import is_eager_on_cpu

LOGITS_PER_CHUNK = 1 << 19
# Each chunk reads the whole embedding, which fewer rows than this, or than C, would not repay.
MIN_CHUNK_ROWS = 256


class Objective(nn.Module):
    """A module, so that `torch.compile` and DDP see the decoder and the loss as one."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, inputs: Tensor, targets: Tensor, segments: Tensor | None) -> Tensor:
        states = self.decoder.states(inputs, segments).flatten(0, 1)  # (B * T, C)
        embedding, targets = self.decoder.embedding.weight, targets.flatten()
        if is_eager_on_cpu(states):
            nats: Tensor = ChunkedCrossEntropy.apply(states, embedding, targets)  # type: ignore[no-untyped-call]
            return nats
        logits = F.linear(states, embedding).float()
        return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


class ChunkedCrossEntropy(torch.autograd.Function):
    """The same loss, a few rows at a time, with its gradients worked out on the way.

    All the logits at once are by far a step's largest tensor, and autograd makes four of that
    size. On a CPU, merely being handed so much fresh memory can take a third of the step.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, embedding: Tensor, targets: Tensor) -> Tensor:
        rows = max(MIN_CHUNK_ROWS, embedding.size(1), LOGITS_PER_CHUNK // len(embedding))
        counted, wanted = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]  # (N, 1)
        nats, to_states, to_embedding = torch.zeros(()), [], torch.zeros_like(embedding)
        chunks = (each.split(rows) for each in (states * counted, wanted, counted))
        for x, target, counts in zip(*chunks, strict=True):
            log_chances = F.linear(x, embedding).log_softmax(dim=1)  # (rows, V)
            log_chance = log_chances.gather(1, target)
            nats -= (log_chance * counts).sum(dtype=torch.float32)
            # A logit's gradient is its token's chance, less one for the right token.
            to_logits = log_chances.exp_().scatter_(1, target, log_chance.expm1())
            to_states.append(to_logits @ embedding)
            to_embedding += to_logits.T @ x
        ctx.save_for_backward(torch.cat(to_states).to(states.dtype) * counted, to_embedding)
        return nats

    @staticmethod
    def backward(ctx: Any, *to_nats: Tensor) -> tuple[Tensor, Tensor, None]:
        to_states, to_embedding = ctx.saved_tensors
        return to_states * to_nats[0], to_embedding.mul_(to_nats[0]), None
