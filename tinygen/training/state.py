"""Everything that training changes, and the one update that changes it."""

import math

import safetensors.torch
from torch import Tensor

from tinygen.corpus.batches import TrainingBatches
from tinygen.corpus.bpe_dropout import BpeDropout
from tinygen.model.decoder import Decoder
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


class TrainState:
    def __init__(self, plan: Plan, world: World, saved: Checkpoint | None = None) -> None:
        recipe, seed, manifest = plan.recipe, plan.given.seed, saved.manifest if saved else None
        self.plan, self.world = plan, world
        self.step = manifest.step if manifest else 0
        self.schedule = Schedule.after(manifest, recipe)
        self.batches = TrainingBatches(plan.corpus.train, plan.seq_len, recipe.batch_size, seed)
        self.bpe_dropout = BpeDropout(plan.corpus.tokenizer, seed)

        self.decoder = _first_decoder(plan, saved).to(world.device(recipe.device)).eval()
        self.circuit = InductionCircuit(self.decoder, plan.copy_heads)
        self.gradients = Gradients(self.decoder, self.circuit, plan, world)
        self.optimizer = Optimizer(self.decoder, recipe, bool(plan.pretrained))
        if saved and self.step:
            stored = safetensors.torch.load((saved.path / STATE_FILE).read_bytes())
            for name, tensor in self._tensors().items():
                tensor.copy_(stored[name])

    def update(self) -> Tensor:
        """Take one step. Returns this process's share of its mean loss, or NaN if it has ruined
        the weights. That stays on the device, which may still be at work."""
        recipe, rate_factor = self.plan.recipe, self.schedule.factor(self.step)
        batch = self.batches[self.step]
        if recipe.bpe_dropout:  # it fades with the rates, so the model ends on the usual spelling
            batch = self.bpe_dropout(batch, self.step, recipe.bpe_dropout * rate_factor)

        loss, norm = self.gradients.compute(batch, self.step)
        with self.circuit.held():
            self.optimizer.update(self.step + 1, rate_factor)
        self.step, self.last_batch = self.step + 1, batch

        if self.step == recipe.steps and self.plan.pretrained and self.plan.epochs < 1:
            # The last word of a short fine-tuning run: what counting tells of the text unread.
            match_frequencies(self.decoder, self.plan)
        return loss.where(norm.isfinite(), math.nan)

    def files(self) -> dict[str, bytes]:
        """The contents of a checkpoint."""
        model = hugging_face.model_files(
            self.decoder, self.plan.corpus.tokenizer, self.plan.sample_rules
        )
        tensors = {name: tensor.cpu() for name, tensor in self._tensors().items()}
        return model | {STATE_FILE: safetensors.torch.save(tensors)}

    def _tensors(self) -> dict[str, Tensor]:
        """All that resuming needs besides the weights and the step."""
        return self.optimizer.state() | self.gradients.state()


def _first_decoder(plan: Plan, saved: Checkpoint | None) -> Decoder:
    if saved:
        return read_decoder(saved.path, plan.dropout)
    if plan.pretrained:
        return read_decoder(plan.pretrained.folder, plan.dropout)
    decoder = Decoder(plan.shape, plan.dropout)
    decoder.initialise(plan.given.seed)
    start_from_bigrams(decoder.embedding.weight, plan.corpus.train)
    InductionCircuit(decoder, plan.copy_heads).wire(plan.given.seed)
    return decoder
