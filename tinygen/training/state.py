"""Everything that training changes, and the one update that changes it."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tinygen.corpus.batches import IGNORED, Batch, TrainingBatches
from tinygen.inference.scoring import summed_loss
from tinygen.model.decoder import Decoder
from tinygen.model.devices import DTYPES
from tinygen.storage import hugging_face
from tinygen.storage.checkpoint import STATE_FOLDER, Checkpoint
from tinygen.training.optimizer import Optimizer
from tinygen.training.plan import Plan
from tinygen.training.schedule import Schedule
from tinygen.training.world import World

STATE_FILE = f"{STATE_FOLDER}optimizer.safetensors"
MAX_GRADIENT_NORM = 1.0
# Norms can keep a ruined model's loss finite. Guessing among a million tokens scores only 14.
MAX_SANE_LOSS = 100.0
MAX_SANE_WEIGHT = 100.0  # in a matrix; blocks can blow up while the loss merely returns to chance
# fp16 gradients underflow unless the loss is scaled up. The scale creeps up until they overflow.
FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_DOUBLES_EVERY = 1000


class DivergedError(Exception):
    """The weights are past saving."""


class TrainState:
    def __init__(self, plan: Plan, world: World, saved: Checkpoint | None = None) -> None:
        recipe = plan.recipe
        self.plan = plan
        self.world = world
        self.step = saved.manifest.step if saved and saved.manifest else 0
        self.schedule = Schedule.after(saved.manifest if saved else None, recipe)
        self.batches = TrainingBatches(
            plan.corpus.train, plan.shape.seq_len, recipe.batch_size, plan.given.seed
        )
        self.decoder = Decoder(plan.shape, plan.dropout)
        self.decoder.initialise(plan.given.seed)
        self.decoder.to(world.device(recipe.device)).eval()  # dropout is on only within `update`
        self.optimizer = Optimizer(self.decoder, recipe)
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE)
        if saved:
            self._restore(saved.path)
        # Wrappers share the decoder's weights, and are never what is saved.
        self.replica = world.replicate(self.decoder, self.decoder.device)
        self.model = (
            cast(nn.Module, torch.compile(self.replica)) if recipe.compile else self.replica
        )

    def update(self) -> tuple[float, int]:
        """Take one step. Returns the batch's mean loss and its number of targets."""
        batch = self.last_batch = self.batches[self.step]
        scaled = self.plan.recipe.precision == "fp16"
        loss, norm = self._compute_gradients(batch, self.loss_scale.item() if scaled else 1.0)
        while scaled and not math.isfinite(norm) and self.loss_scale > 1:
            self.loss_scale /= 2  # redo the step rather than skip it, so that no batch is lost
            loss, norm = self._compute_gradients(batch, self.loss_scale.item())
        _require_sane(loss if math.isfinite(norm) else math.nan)

        self.optimizer.update(self.step + 1, self.schedule.factor(self.step))
        self.step += 1
        if scaled and self.step % LOSS_SCALE_DOUBLES_EVERY == 0:
            self.loss_scale *= 2
        return loss, batch.target_count

    @torch.inference_mode()
    def require_sane_weights(self) -> None:
        """A step's loss predates its update, so it cannot vouch for the new weights."""
        row = self.last_batch[:1]
        loss = summed_loss(self.decoder, row, self.decoder.device).item() / row.target_count
        tensors = (*self.decoder.parameters(), *self.optimizer.state().values())
        _require_sane(loss if all(tensor.isfinite().all() for tensor in tensors) else math.nan)
        largest = max(w.abs().max().item() for w in self.decoder.parameters() if w.ndim == 2)
        if largest > MAX_SANE_WEIGHT:
            raise DivergedError(f"a weight grew to {largest:,.0f}")

    def files(self) -> dict[str, bytes]:
        """The contents of a checkpoint."""
        model = hugging_face.model_files(
            self.decoder, self.plan.corpus.tokenizer, self.plan.sample_rules
        )
        tensors = {name: tensor.cpu() for name, tensor in self._tensors().items()}
        return model | {STATE_FILE: safetensors.torch.save(tensors)}

    def _restore(self, folder: Path) -> None:
        hugging_face.read_weights(folder, self.decoder)
        saved = safetensors.torch.load((folder / STATE_FILE).read_bytes())
        for name, tensor in self._tensors().items():
            tensor.copy_(saved[name])

    def _tensors(self) -> dict[str, Tensor]:
        return self.optimizer.state() | {"loss_scale": self.loss_scale}

    def _compute_gradients(self, batch: Batch, loss_scale: float) -> tuple[float, float]:
        """Returns the mean loss over all processes, and the gradient's norm before clipping."""
        recipe, world, device = self.plan.recipe, self.world, self.decoder.device
        # Every target weighs the same, wherever it is computed. DDP averages, so undo that.
        weight = loss_scale * world.size / batch.target_count
        parts = _micro_batches(batch, world, recipe.micro_batch_size)
        dtype = DTYPES[recipe.precision]
        nats = torch.zeros((), device=device)
        self.decoder.train().zero_grad()
        self._seed_dropout()
        for part in parts:
            with self._exchanging_gradients(part is parts[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = summed_loss(self.model, part, device)
                (loss * weight).backward()
            nats += loss.detach()
        self.decoder.eval()

        gradients = [p.grad for p in self.decoder.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item() / loss_scale
        torch._foreach_mul_(
            gradients, MAX_GRADIENT_NORM / max(norm, MAX_GRADIENT_NORM) / loss_scale
        )
        return sum(world.gather(nats.item())) / batch.target_count, norm

    def _exchanging_gradients(self, now: bool) -> AbstractContextManager[None]:
        """Processes need exchange gradients only once, after the last micro-batch."""
        if isinstance(self.replica, nn.parallel.DistributedDataParallel) and not now:
            return cast(AbstractContextManager[None], self.replica.no_sync())
        return nullcontext()

    def _seed_dropout(self) -> None:
        """From the step, so that a resumed run needs no saved generator to draw the same masks."""
        if self.plan.dropout:
            entropy = np.random.SeedSequence(
                self.plan.given.seed, spawn_key=(self.step, self.world.rank)
            )
            torch.manual_seed(int(entropy.generate_state(1)[0]))


def _micro_batches(batch: Batch, world: World, rows: int) -> list[Batch]:
    mine = batch[world.rank :: world.size]
    if not len(mine):  # more processes than rows: take part in the exchange, and add nothing
        row = batch[:1]
        mine = Batch(row.inputs, np.full_like(row.targets, IGNORED), row.segments)
    return [mine[first : first + rows] for first in range(0, len(mine), rows)]


def _require_sane(loss: float) -> None:
    if not loss < MAX_SANE_LOSS:
        raise DivergedError(
            f"the loss {'is not finite' if not math.isfinite(loss) else f'rose to {loss:,.0f}'}"
        )
