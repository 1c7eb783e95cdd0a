"""Every setting, with its type, limits and default. `auto` is held as None until sizing.

The manual's table of keys is made from this file, by `make docs`.
"""

import codecs
import io
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE][+-]?\d+", value):
        return float(value)  # so that `steps: 1e4` is a whole number
    return value


def _auto_as_none(value: Any) -> Any:
    return None if value == "auto" else value


def _as_tuple(value: Any) -> Any:
    return (value,) if isinstance(value, str) else () if value is None else value


def _encodable(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("is not valid text; check the encoding of your terminal or file")
    return text


T = TypeVar("T")
AUTO = BeforeValidator(_auto_as_none)
Auto = Annotated[T | None, AUTO]
Whole = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1, le=10**9)]
Seed = Annotated[Whole, Field(ge=0, le=2**63 - 1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_tuple)]

Arch = Literal["modern", "gpt2"]
Device = Literal["cpu", "cuda", "mps"]
ExportFormat = Literal["hf", "gguf"]
FloatType = Literal["f32", "f16"]
Format = Literal["text", "lines", "csv", "jsonl", "midi"]
OptimizerName = Literal["muon", "adamw"]
Precision = Literal["fp32", "bf16", "fp16"]

SECTIONS = ("data", "tokenizer", "model", "train")
BYTE_LEVEL_VOCAB_SIZE = 257  # every byte, and the document separator
DEFAULT_FIELD = "text"
MAX_LAYERS = 1000
MAX_SEQ_LEN = 32_768


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DataConfig(Section):
    source: Annotated[Texts, Field(min_length=1)]
    """A file, folder, glob or URL."""
    sha256: str | None = None
    """The checksum that a single file or URL must have."""
    val_source: Texts = ()
    """Validation text, instead of a share of the source."""
    val_fraction: Annotated[Real, Field(ge=0, le=0.5)] = 0.1
    """The share of the source that is held out. 0 turns validation off."""
    format: Auto[Format] = None
    """`auto` goes by the extension."""
    field: Text = DEFAULT_FIELD
    """The CSV column or JSON key that holds the text."""
    encoding: str = "utf-8-sig"
    """Any Python text encoding."""
    transpose: Annotated[Whole, Field(ge=0, le=12)] = 0
    """For MIDI: also train on copies up to this many semitones higher and lower."""

    @field_validator("sha256")
    @classmethod
    def _is_digest(cls, digest: str | None) -> str | None:
        if digest is not None and not re.fullmatch("[0-9a-fA-F]{64}", digest):
            raise ValueError("should be 64 hexadecimal digits, as sha256sum prints them")
        return digest and digest.lower()

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
            name = codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding; try utf-8, utf-16 or cp1252") from None
        return "utf-8-sig" if name == "utf-8" else name  # a byte order mark is never text


class TokenizerConfig(Section):
    kind: Literal["bpe", "char", "word"] = "bpe"
    """Byte-level BPE, single characters, or whole words."""
    path: Text | None = None
    """A ready `tokenizer.json`, instead of `kind` and `vocab_size`."""
    vocab_size: Auto[Annotated[Whole, Field(ge=3, le=1_000_000)]] = None
    """An upper limit: the model is sized from what the corpus yields."""

    @field_validator("vocab_size")
    @classmethod
    def _holds_every_byte(cls, size: int | None, info: ValidationInfo) -> int | None:
        is_byte_level = info.data.get("kind") in ("bpe", "char") and not info.data.get("path")
        if size and size < BYTE_LEVEL_VOCAB_SIZE and is_byte_level:
            raise ValueError(f"{size} cannot hold every byte; use {BYTE_LEVEL_VOCAB_SIZE} or more")
        return size


class ModelConfig(Section):
    pretrained: Text | None = None
    """A model to fine-tune: a run, a checkpoint, a folder or `hf:OWNER/NAME`."""
    arch: Arch = "modern"
    """`modern` has RMSNorm, rotary positions, QK-norm and SwiGLU."""
    heads: Annotated[Whole, Field(ge=1, le=256)] = 4
    """8 by default for MIDI. They must divide the width, for `modern` into even sizes."""
    copy_heads: Auto[Annotated[Whole, Field(ge=0, le=256)]] = None
    """How many heads of the second layer are wired to copy from the context."""
    seq_len: Auto[Annotated[Whole, Field(ge=2, le=MAX_SEQ_LEN)]] = None
    """How many tokens the model sees at once."""
    layers: Auto[Annotated[Whole, Field(ge=1, le=MAX_LAYERS)]] = None
    """How many blocks of attention and MLP."""
    width: Auto[Annotated[Whole, Field(ge=2, le=65_536)]] = None
    """Channels for each token."""
    dropout: Auto[Annotated[Real, Field(ge=0, lt=1)]] = None
    """On the embeddings and on each block's two outputs."""

    @field_validator("width")
    @classmethod
    def _divides_into_heads(cls, width: int | None, info: ValidationInfo) -> int | None:
        heads = info.data.get("heads")
        if width is None or heads is None or info.data.get("pretrained"):
            return width
        # Rotary positions turn a head's channels in pairs.
        unit = 2 * heads if info.data.get("arch") == "modern" else heads
        if width % unit:
            kind = "equal" if width % heads else "even"
            raise ValueError(
                f"{width} does not divide into {heads} heads of {kind} size; "
                f"heads: {heads} with width: {max(1, round(width / unit)) * unit} works"
            )
        return width


class TrainConfig(Section):
    steps: Auto[Count] = None
    """How many updates."""
    minutes: Annotated[Real, Field(gt=0, le=1e6)] | None = None
    """Instead of steps. It sizes the model, and a few timed steps turn it into `steps`."""
    batch_size: Auto[Annotated[Whole, Field(ge=1, le=1_000_000)]] = None
    """Sequences in each update, over all processes."""
    micro_batch_size: Auto[Count] = None
    """Sequences in memory at once. It does not change the updates."""
    optimizer: Auto[OptimizerName] = None
    """`muon` is Muon for the blocks' matrices and AdamW for the rest."""
    lr: Auto[Annotated[Real, Field(gt=0, le=1e6)]] = None
    """AdamW's peak rate."""
    muon_lr: Auto[Annotated[Real, Field(gt=0, le=1e6)]] = None
    """Muon's peak rate."""
    warmup_steps: Auto[Annotated[Whole, Field(ge=0, le=10**9)]] = None
    """Rates rise in a line for this long, then fall in a line towards zero."""
    short_window_steps: Auto[Annotated[Whole, Field(ge=0, le=10**9)]] = None
    """For this long, three steps in four cut each row into four windows (or into two or one, if
    `seq_len` does not divide)."""
    weight_decay: Auto[Annotated[Real, Field(ge=0, le=1e6)]] = None
    """On matrices, as a multiple of their rate."""
    bpe_dropout: Auto[Annotated[Real, Field(ge=0, le=1)]] = None
    """The peak share of tokens spelt as their two parts. It rises and falls with the rates."""
    eval_every: Auto[Count] = None
    """Steps between validations. The last step is always validated."""
    save_every: Auto[Count] = None
    """Steps between checkpoints, besides the automatic ones."""
    device: Auto[Device] = None
    """`auto` takes CUDA, then MPS, then the CPU."""
    precision: Auto[Precision] = None
    """Of the arithmetic in a step. Weights are always fp32."""
    compile: Auto[bool] = None
    """Whether to use `torch.compile`."""


class Config(Section):
    name: Auto[str] = None
    """The run's folder under `checkpoints/`. `auto` is the corpus's name."""
    seed: Seed = 0
    """Decides the initial weights, the batches and both kinds of dropout."""
    data: DataConfig
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()

    @field_validator("name")
    @classmethod
    def _is_folder_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r'\w[^\x00-\x1f/\\:*?"<>|]{0,79}', name):
            raise ValueError(
                "should be a folder's name, such as holmes; to put the run elsewhere, use --out"
            )
        return name


class Sampling(Section):
    """How the next token is drawn, and when a sample ends."""

    max_tokens: Count | None = None  # None: the model's own default
    temperature: Annotated[Real, Field(ge=0)] = 0.8
    top_k: Annotated[Whole, Field(ge=1)] | None = None
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[Real, Field(ge=0.01, le=100)] = 1.0
    stop: Texts = ()
    seed: Seed | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


def default_heads(corpus_format: Format | None) -> int:
    """Several voices at once give attention more to follow than a line of text does."""
    return 8 if corpus_format == "midi" else ModelConfig().heads
