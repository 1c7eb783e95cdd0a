"""Everything that training changes, and the one update that changes it."""

import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from tinygen.corpus.batches import Batch, TrainingBatches
from tinygen.corpus.bpe_dropout import BpeDropout
from tinygen.errors import TinygenError
from tinygen.inference.leaks import find_leak
from tinygen.inference.scoring import summed_loss
from tinygen.model.decoder import Decoder
from tinygen.model.devices import precisions_to_check, send
from tinygen.model.induction import InductionCircuit
from tinygen.planning.plan import Plan
from tinygen.storage import hugging_face
from tinygen.storage.checkpoint import STATE_FOLDER, Checkpoint
from tinygen.storage.weights import read_decoder
from tinygen.training.bigrams import start_from_bigrams
from tinygen.training.frequencies import match_frequencies
from tinygen.training.gradients import Gradients
from tinygen.training.optimizer import Optimizer
from tinygen.training.schedule import Schedule
from tinygen.training.world import World

STATE_FILE = f"{STATE_FOLDER}optimizer.safetensors"
# Norms can keep a ruined model's loss finite. Guessing among a million tokens scores only 14.
MAX_SANE_LOSS = 100.0
MAX_SANE_WEIGHT = 100.0  # in a matrix; blocks can blow up while the loss merely returns to chance
# fp16 gradients underflow unless the loss is scaled up. The scale creeps up until they overflow.
FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_DOUBLES_EVERY = 1000
LEAK_TEST_TOKENS = 64
FREQUENCY_TOKENS = 4096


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
            plan.corpus.train, plan.seq_len, recipe.batch_size, plan.given.seed
        )
        self.bpe_dropout = BpeDropout(plan.corpus.tokenizer, plan.given.seed)
        start = saved.path if saved else plan.pretrained.folder if plan.pretrained else None
        self.decoder = read_decoder(start, plan.dropout) if start else _fresh_decoder(plan)
        self.circuit = InductionCircuit(self.decoder, plan.copy_heads)
        if not start:
            self.circuit.wire(plan.given.seed)
        self.decoder.to(world.device(recipe.device)).eval()  # dropout is on only within `update`
        self.optimizer = Optimizer(self.decoder, recipe, bool(plan.pretrained))
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE)
        if saved and self.step:
            self._restore(saved.path)
        self.gradients = Gradients(self.decoder, self.circuit, plan, world)

    def update(self) -> Tensor:
        """Take one step. Returns this process's share of its mean loss, or NaN if it has ruined
        the weights. That stays on the device, which may still be at work."""
        recipe, factor = self.plan.recipe, self.schedule.factor(self.step)
        batch = self.batches[self.step]
        if recipe.bpe_dropout:  # it fades with the rates, so the model ends on the usual spelling
            batch = self.bpe_dropout(batch, self.step, recipe.bpe_dropout * factor)
        self.last_batch = batch
        if recipe.precision == "fp16":
            loss, norm = self._scaled_gradients(batch)
        else:
            loss, norm = self.gradients.compute(batch, self.step, loss_scale=1.0)
        with self.circuit.held():
            self.optimizer.update(self.step + 1, factor)
        self.step += 1
        if self.step == recipe.steps and self.plan.pretrained and self.plan.epochs < 1:
            self._match_frequencies()
        return loss.where(norm.isfinite(), math.nan)

    @torch.inference_mode()
    def require_sane_weights(self) -> None:
        """A step's loss predates its update, so it cannot vouch for the new weights."""
        row = self.last_batch[:1]
        loss = summed_loss(self.decoder, row).item() / row.target_count
        tensors = (*self.decoder.parameters(), *self.optimizer.state().values())
        require_sane_loss(loss if all(tensor.isfinite().all() for tensor in tensors) else math.nan)
        largest = max(w.abs().max().item() for w in self.decoder.parameters() if w.ndim == 2)
        if largest > MAX_SANE_WEIGHT:
            raise DivergedError(f"a weight grew to {largest:,.0f}")

    def require_no_leak(self) -> None:
        """A quick form of `tinygen check`. A fresh model's blocks add nothing, and would pass."""
        row = send(self.last_batch.inputs[:1, :LEAK_TEST_TOKENS], self.decoder.device)
        cuts = {1, row.size(1) // 2, row.size(1) - 1}
        for precision in precisions_to_check(self.plan.recipe.precision, self.plan.recipe.device):
            if leak := find_leak(self.decoder, row, cuts, precision):
                raise TinygenError(
                    f"Training has stopped, since the model can see its future: {leak}, in "
                    f"{precision}. The fault is in tinygen or PyTorch, not in your data. Please "
                    "report it; meanwhile, try train.device=cpu and train.precision=fp32."
                )

    def files(self) -> dict[str, bytes]:
        """The contents of a checkpoint."""
        model = hugging_face.model_files(
            self.decoder, self.plan.corpus.tokenizer, self.plan.sample_rules
        )
        tensors = {name: tensor.cpu() for name, tensor in self._tensors().items()}
        return model | {STATE_FILE: safetensors.torch.save(tensors)}

    def _match_frequencies(self) -> None:
        tokens, seq_len = self.plan.corpus.train, self.plan.seq_len
        rows = TrainingBatches(tokens, seq_len, 1, self.plan.given.seed)
        unread = self.step * self.plan.recipe.batch_size
        count = math.ceil(FREQUENCY_TOKENS / seq_len)
        match_frequencies(self.decoder, tokens, (rows[unread + n] for n in range(count)))

    def _restore(self, folder: Path) -> None:
        saved = safetensors.torch.load((folder / STATE_FILE).read_bytes())
        for name, tensor in self._tensors().items():
            tensor.copy_(saved[name])

    def _tensors(self) -> dict[str, Tensor]:
        return self.optimizer.state() | {"loss_scale": self.loss_scale}

    def _scaled_gradients(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A step that overflows is redone rather than skipped, so that no batch is lost."""
        loss, norm = self.gradients.compute(batch, self.step, self.loss_scale.item())
        while not norm.isfinite() and self.loss_scale > 1:
            self.loss_scale /= 2
            loss, norm = self.gradients.compute(batch, self.step, self.loss_scale.item())
        if (self.step + 1) % LOSS_SCALE_DOUBLES_EVERY == 0:
            self.loss_scale *= 2
        return loss, norm


def _fresh_decoder(plan: Plan) -> Decoder:
    decoder = Decoder(plan.shape, plan.dropout)
    decoder.initialise(plan.given.seed)
    start_from_bigrams(decoder.embedding.weight, plan.corpus.train)
    return decoder


def require_sane_loss(loss: float) -> None:
    if not loss < MAX_SANE_LOSS:
        raise DivergedError(
            f"the loss {'is not finite' if not math.isfinite(loss) else f'rose to {loss:,.0f}'}"
        )
