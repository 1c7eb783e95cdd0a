"""One batch's gradients, over micro-batches and processes. Only fp16 waits for the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from tinygen.corpus.batches import IGNORED, Batch
from tinygen.inference.scoring import tensors_of
from tinygen.model.decoder import Decoder
from tinygen.model.devices import computing_in
from tinygen.model.induction import InductionCircuit
from tinygen.planning.plan import Plan
from tinygen.training.objective import Objective
from tinygen.training.world import World

MAX_GRADIENT_NORM = 1.0
# fp16 gradients underflow unless the loss is scaled up. The scale creeps up until they overflow.
FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_DOUBLES_EVERY = 1000


class Gradients:
    def __init__(
        self, decoder: Decoder, circuit: InductionCircuit, plan: Plan, world: World
    ) -> None:
        self.decoder = decoder
        self.circuit = circuit
        self.plan = plan
        self.world = world
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE)
        # Wrappers share the decoder's weights, and are never what is saved.
        self.replica = world.replicate(Objective(decoder), decoder.device)
        self.objective = self.replica
        if plan.recipe.compile:
            self.objective = cast(nn.Module, torch.compile(self.replica, dynamic=False))

    def compute(self, batch: Batch, step: int) -> tuple[Tensor, Tensor]:
        """Leave clipped gradients on the weights. Returns this process's share of the mean loss,
        and the gradients' norm before clipping."""
        if self.plan.recipe.precision != "fp16":
            return self._backward(batch, step, loss_scale=1.0)
        # A step that overflows is redone rather than skipped, so that no batch is lost.
        loss, norm = self._backward(batch, step, self.loss_scale.item())
        while not norm.isfinite() and self.loss_scale > 1:
            self.loss_scale /= 2
            loss, norm = self._backward(batch, step, self.loss_scale.item())
        if (step + 1) % LOSS_SCALE_DOUBLES_EVERY == 0:
            self.loss_scale *= 2
        return loss, norm

    def state(self) -> dict[str, Tensor]:
        return {"loss_scale": self.loss_scale}

    def _backward(self, batch: Batch, step: int, loss_scale: float) -> tuple[Tensor, Tensor]:
        recipe, device = self.plan.recipe, self.decoder.device
        # Every target weighs the same, wherever it is computed. DDP averages, so undo that.
        weight = loss_scale * self.world.size / batch.target_count
        windows = self.plan.windows_per_row(step)
        parts = [part.cut(windows) for part in self._micro_batches(batch)]
        nats = torch.zeros((), device=device)
        self.decoder.train().zero_grad()
        self._seed_dropout(step)
        for part in parts:
            with self._exchanging(part is parts[-1]):
                with computing_in(recipe.precision, recipe.device):
                    loss = self.objective(*tensors_of(part, device))
                (loss * weight).backward()
            nats += loss.detach()
        self.decoder.eval()  # dropout is on only here
        self.circuit.drop_gradients()
        return nats / batch.target_count, self._clip(loss_scale)

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        mine, rows = batch[self.world.rank :: self.world.size], self.plan.recipe.micro_batch_size
        if not len(mine):  # more processes than rows: take part in the exchange, and add nothing
            row = batch[:1]
            mine = Batch(row.inputs, np.full_like(row.targets, IGNORED), row.segments)
        return [mine[first : first + rows] for first in range(0, len(mine), rows)]

    def _seed_dropout(self, step: int) -> None:
        """From the step, so that a resumed run needs no saved generator to draw the same masks."""
        if self.plan.dropout:
            key = (step, self.world.rank)
            entropy = np.random.SeedSequence(self.plan.given.seed, spawn_key=key)
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _exchanging(self, now: bool) -> AbstractContextManager[None]:
        """Processes need exchange gradients only once, after the last micro-batch."""
        if isinstance(self.replica, nn.parallel.DistributedDataParallel) and not now:
            return cast(AbstractContextManager[None], self.replica.no_sync())
        return nullcontext()

    def _clip(self, loss_scale: float) -> Tensor:
        gradients = [p.grad for p in self.decoder.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / loss_scale
        shrink = MAX_GRADIENT_NORM / norm.clamp(min=MAX_GRADIENT_NORM)
        torch._foreach_mul_(gradients, shrink / loss_scale)
        return norm
