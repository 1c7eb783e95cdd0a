"""A run's settings with nothing left to decide."""

from dataclasses import asdict, dataclass
from functools import cached_property

from tinygen.config.loading import Settings, settings_of, validate
from tinygen.config.schema import Config, Device, OptimizerName, Precision
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.sources import corpus_name
from tinygen.corpus.split import MANY_FILES
from tinygen.model.shape import Shape
from tinygen.storage.hugging_face import SampleRules

SAMPLE_TOKENS = 200
MAX_RECORD_SAMPLE_TOKENS = 8192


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
    weight_decay: float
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
    dropout: float
    recipe: Recipe

    @property
    def config(self) -> Config:
        """With every `auto` replaced, so that planning from it gives this plan again."""
        given, shape = self.given, self.shape
        resolved = {
            "name": run_name(given),
            "data.format": self.corpus.summary.format,
            "tokenizer.vocab_size": given.tokenizer.vocab_size or shape.vocab_size,
            "train.minutes": None,
            "model.seq_len": shape.seq_len,
            "model.layers": shape.layers,
            "model.width": shape.width,
            "model.dropout": self.dropout,
        } | {f"train.{key}": value for key, value in asdict(self.recipe).items()}
        return validate(settings_of(given) | resolved, "the settings")

    @property
    def epochs(self) -> float:
        tokens = self.recipe.steps * self.recipe.batch_size * self.shape.seq_len
        return tokens / len(self.corpus.train.ids)

    @cached_property
    def shareable_settings(self) -> Settings:
        """For a checkpoint, which may be passed on, and so names no files."""
        settings = settings_of(self.config).items()
        return {key: value for key, value in settings if key.startswith(("seed", "model", "train"))}

    @cached_property
    def sample_rules(self) -> SampleRules:
        tokens, tokenizer = self.corpus.train, self.corpus.tokenizer
        # Untrained tokens all look alike to the model, so drawing one sets off a run of garbage.
        never = {*self.corpus.summary.unseen_tokens, tokenizer.unknown}
        # A few long files teach nothing about endings: the split has cut theirs off.
        if not tokens.records and tokens.documents < MANY_FILES:
            never.add(tokenizer.separator)
        room = 2 * int(tokens.lengths().max()) if tokens.records else 0
        max_tokens = max(SAMPLE_TOKENS, min(room, MAX_RECORD_SAMPLE_TOKENS))
        return SampleRules(sorted(token for token in never if token is not None), max_tokens)


def run_name(config: Config) -> str:
    return config.name or corpus_name(config.data.source[0])
