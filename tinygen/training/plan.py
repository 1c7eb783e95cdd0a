"""A run's settings with nothing left to decide."""

from dataclasses import asdict, dataclass

from tinygen.config.loading import settings_of, validate
from tinygen.config.schema import Config, Device, OptimizerName, Precision
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.sources import corpus_name
from tinygen.corpus.split import MANY_FILES
from tinygen.model.shape import Shape
from tinygen.storage.hugging_face import Ending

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

    @property
    def ending(self) -> Ending:
        tokens = self.corpus.train
        if not tokens.records:
            # A few long files teach nothing about endings: the split has cut theirs off.
            return Ending(at_separator=tokens.documents >= MANY_FILES, max_tokens=SAMPLE_TOKENS)
        room = min(2 * int(tokens.lengths().max()), MAX_RECORD_SAMPLE_TOKENS)
        return Ending(at_separator=True, max_tokens=max(SAMPLE_TOKENS, room))


def run_name(config: Config) -> str:
    return config.name or corpus_name(config.data.source[0])
