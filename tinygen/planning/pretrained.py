"""The model that a fine-tuning run starts from, and the corpus as that model reads it."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tinygen import phrases
from tinygen.config.schema import Config, TokenizerConfig
from tinygen.corpus.preparation import Terms, prepare
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.progress import Progress
from tinygen.errors import TinygenError, UsageError
from tinygen.model.shape import Shape
from tinygen.storage import catalogue
from tinygen.storage.model_card import UNNAMED_BASE, base_of
from tinygen.storage.model_config import read_shape
from tinygen.storage.model_folder import TOKENIZER_FILE, SampleRules, read_rules, read_tokenizer
from tinygen.storage.run import Run

log = logging.getLogger(__name__)

# A large model holds out less, or scoring it on a CPU would take as long as training it.
HELD_OUT_BYTES_TIMES_PARAMETERS = 1.6e12
LEAST_HELD_OUT_BYTES = 8000


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    shape: Shape
    rules: SampleRules
    split_special_tokens: bool
    credit: str  # the model that it descends from, for a model card

    @classmethod
    def read(cls, folder: Path, hub_name: str | None = None) -> "Pretrained":
        shape = read_shape(folder)
        tokenizer, credit = read_tokenizer(folder, shape), hub_name or base_of(folder)
        rules = read_rules(folder, shape, tokenizer)
        return cls(folder, shape, rules, tokenizer.split_special_tokens, credit or UNNAMED_BASE)


def named_by(config: Config) -> Pretrained | None:
    if config.model.pretrained is None:
        return None
    try:
        model = catalogue.locate(config.model.pretrained)
    except UsageError:
        raise UsageError(
            f"There is no model at {config.model.pretrained} (model.pretrained). Name a run, a "
            "checkpoint, a Hugging Face folder, or a hub model such as hf:openai-community/gpt2."
        ) from None
    hub_name = catalogue.hub_name_of(model)
    pretrained = catalogue.read_best(model, lambda folder: Pretrained.read(folder, hub_name))
    _refuse_other_shape(config, pretrained.shape)
    return pretrained


def kept_by(run: Run) -> Pretrained | None:
    """A run has its own copy, as step 0. Failing that, any checkpoint has the same shape."""
    if run.config.model.pretrained is None:
        return None
    for checkpoint in reversed(run.checkpoints()):
        if not checkpoint.find_damage(with_state=False):
            return Pretrained.read(checkpoint.path)
    raise TinygenError(
        f"{run.path} has no sound checkpoint, not even its copy of the pretrained model. "
        "Restore one from a copy, or start a new run."
    )


def corpus_for(config: Config, pretrained: Pretrained | None, progress: Progress) -> Corpus:
    if pretrained is None:
        return prepare(config, progress)
    if config.tokenizer != TokenizerConfig():
        log.warning("The pretrained model's tokenizer applies, so the tokenizer keys go unused.")
    tokenizer = TokenizerConfig(path=str(pretrained.folder / TOKENIZER_FILE))
    affordable = int(HELD_OUT_BYTES_TIMES_PARAMETERS / pretrained.shape.parameters)
    terms = Terms(max(affordable, LEAST_HELD_OUT_BYTES), pretrained.split_special_tokens)
    return prepare(config.model_copy(update={"tokenizer": tokenizer}), progress, terms)


def _refuse_other_shape(config: Config, shape: Shape) -> None:
    written = config.model.model_dump(exclude_unset=True, exclude_none=True)
    faults = [
        f"model.{key}: it has {getattr(shape, key)}, and you gave {written[key]}"
        for key in ("arch", "heads", "layers", "width")
        if written.get(key) not in (None, getattr(shape, key))
    ]
    if written.get("seq_len", 0) > shape.seq_len:
        most = phrases.count(shape.seq_len, "token")
        faults.append(f"model.seq_len: it sees at most {most}, and you gave {written['seq_len']}")
    if written.get("copy_heads"):
        faults.append("model.copy_heads: only a fresh model can be wired with them")
    if faults:
        heading = f"The shape of {config.model.pretrained} applies, so remove these keys:"
        raise UsageError(phrases.indented(heading, faults))
