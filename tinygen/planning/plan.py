"""A run's settings with nothing left to decide."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property

from tinygen.config.loading import settings_of, validate
from tinygen.config.schema import Config, Device, OptimizerName, Precision
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.sources import corpus_name
from tinygen.corpus.split import MANY_FILES
from tinygen.model.shape import Shape
from tinygen.planning.pretrained import Pretrained
from tinygen.storage.checkpoint import Manifest
from tinygen.storage.metrics import Scores
from tinygen.storage.model_folder import SAMPLE_TOKENS, SampleRules

SHORT_WINDOWS_PER_ROW = 4
WHOLE_ROWS_EVERY = 4
MAX_RECORD_SAMPLE_TOKENS = 8192
SIDE_JOB_SHARE = 0.12  # validating, in fp32, and saving add up to this much to the steps' time
HARMLESS_EPOCHS = 4  # up to here, repeated text is about as good as new


@dataclass(frozen=True)
class Recipe:
    """The `train` section, resolved."""

    steps: int
    batch_size: int
    micro_batch_size: int
    optimizer: OptimizerName
    lr: float
    muon_lr: float
    warmup_steps: int
    short_window_steps: int
    weight_decay: float
    bpe_dropout: float
    eval_every: int
    save_every: int
    device: Device
    precision: Precision
    compile: bool


@dataclass(frozen=True)
class Plan:
    given: Config
    corpus: Corpus
    shape: Shape
    seq_len: int  # of a training row; a pretrained model may see further
    dropout: float
    copy_heads: int
    recipe: Recipe
    pretrained: Pretrained | None = None

    @property
    def config(self) -> Config:
        """With every `auto` replaced, so that planning from it gives this plan again."""
        given, shape = self.given, self.shape
        resolved = {
            "name": run_name(given),
            "data.format": self.corpus.summary.format,
            "train.minutes": None,
            "model.arch": shape.arch,
            "model.heads": shape.heads,
            "model.seq_len": self.seq_len,
            "model.layers": shape.layers,
            "model.width": shape.width,
            "model.dropout": self.dropout,
            "model.copy_heads": self.copy_heads,
        } | {f"train.{key}": value for key, value in asdict(self.recipe).items()}
        if not (self.pretrained or given.tokenizer.vocab_size):
            resolved["tokenizer.vocab_size"] = shape.vocab_size
        return validate(settings_of(given) | resolved, "the settings")

    def windows_per_row(self, step: int) -> int:
        """Early on, a model learns from nearby tokens, and short windows teach that sooner and
        more cheaply. Some steps stay whole, so that every checkpoint can use its full context."""
        is_short = step < self.recipe.short_window_steps and step % WHOLE_ROWS_EVERY
        return math.gcd(self.seq_len, SHORT_WINDOWS_PER_ROW) if is_short else 1

    @property
    def epochs(self) -> float:
        tokens = self.recipe.steps * self.recipe.batch_size * self.seq_len
        return tokens / len(self.corpus.train.ids)

    def manifest(self, step: int, schedule_start: int, scores: Scores) -> Manifest:
        """A checkpoint may be passed on, and so names no files."""
        settings = settings_of(self.config).items()
        shared = {k: v for k, v in settings if k.startswith(("seed", "model", "train"))}
        del shared["model.pretrained"]
        return Manifest(
            step=step,
            schedule_start=schedule_start,
            schedule_end=self.recipe.steps,
            settings=shared,
            base_model=self.pretrained.credit if self.pretrained else None,
            **scores,
        )

    @cached_property
    def sample_rules(self) -> SampleRules:
        tokens, tokenizer = self.corpus.train, self.corpus.tokenizer
        # Untrained tokens all look alike to the model, so drawing one sets off a run of garbage.
        never = set(self.corpus.summary.unseen_tokens)
        if self.pretrained:  # it has seen more than this corpus
            seen_here = set(range(tokenizer.vocab_size)) - never
            never = set(self.pretrained.rules.never) - seen_here
        if tokenizer.unknown is not None:
            never.add(tokenizer.unknown)
        # A few long files teach nothing about endings: the split has cut theirs off.
        if not tokens.records and self._endings < MANY_FILES:
            never.add(tokenizer.separator)
        room = 2 * int(tokens.lengths().max()) if tokens.records else 0
        max_tokens = max(SAMPLE_TOKENS, min(room, MAX_RECORD_SAMPLE_TOKENS))
        return SampleRules(sorted(never), max_tokens)

    @property
    def _endings(self) -> int:
        tokens, tokenizer = self.corpus.train, self.corpus.tokenizer
        if tokenizer.split_special_tokens:
            return tokens.documents
        # GPT-2's users mark endings in the text itself.
        return int((tokens.ids == tokenizer.separator).sum()) - 1


def run_name(config: Config) -> str:
    return config.name or corpus_name(config.data.source[0])
