"""Every setting, with its type, limits and default. `auto` is held as None until sizing."""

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

BYTE_LEVEL_VOCAB_SIZE = 257  # every byte, and the document separator
DEFAULT_FIELD = "text"
MAX_LAYERS = 1000
MAX_SEQ_LEN = 32_768


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DataConfig(Section):
    source: Annotated[Texts, Field(min_length=1)]
    sha256: str | None = None
    val_source: Texts = ()
    val_fraction: Annotated[Real, Field(ge=0, le=0.5)] = 0.1
    format: Auto[Format] = None
    field: Text = DEFAULT_FIELD
    encoding: str = "utf-8-sig"
    transpose: Annotated[Whole, Field(ge=0, le=12)] = 0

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
    path: Text | None = None
    vocab_size: Auto[Annotated[Whole, Field(ge=3, le=1_000_000)]] = None

    @field_validator("vocab_size")
    @classmethod
    def _holds_every_byte(cls, size: int | None, info: ValidationInfo) -> int | None:
        is_byte_level = info.data.get("kind") in ("bpe", "char") and not info.data.get("path")
        if size and size < BYTE_LEVEL_VOCAB_SIZE and is_byte_level:
            raise ValueError(f"{size} cannot hold every byte; use {BYTE_LEVEL_VOCAB_SIZE} or more")
        return size


class ModelConfig(Section):
    pretrained: Text | None = None
    arch: Arch = "modern"
    heads: Annotated[Whole, Field(ge=1, le=256)] = 4
    copy_heads: Auto[Annotated[Whole, Field(ge=0, le=256)]] = None
    seq_len: Auto[Annotated[Whole, Field(ge=2, le=MAX_SEQ_LEN)]] = None
    layers: Auto[Annotated[Whole, Field(ge=1, le=MAX_LAYERS)]] = None
    width: Auto[Annotated[Whole, Field(ge=2, le=65_536)]] = None
    dropout: Auto[Annotated[Real, Field(ge=0, lt=1)]] = None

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
    minutes: Annotated[Real, Field(gt=0, le=1e6)] | None = None
    batch_size: Auto[Annotated[Whole, Field(ge=1, le=1_000_000)]] = None
    micro_batch_size: Auto[Count] = None
    optimizer: Auto[OptimizerName] = None
    lr: Auto[Annotated[Real, Field(gt=0, le=1e6)]] = None
    muon_lr: Auto[Annotated[Real, Field(gt=0, le=1e6)]] = None
    warmup_steps: Auto[Annotated[Whole, Field(ge=0, le=10**9)]] = None
    short_window_steps: Auto[Annotated[Whole, Field(ge=0, le=10**9)]] = None
    weight_decay: Auto[Annotated[Real, Field(ge=0, le=1e6)]] = None
    bpe_dropout: Auto[Annotated[Real, Field(ge=0, le=1)]] = None
    eval_every: Auto[Count] = None
    save_every: Auto[Count] = None
    device: Auto[Device] = None
    precision: Auto[Precision] = None
    compile: Auto[bool] = None


class Config(Section):
    name: Auto[str] = None
    seed: Seed = 0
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
