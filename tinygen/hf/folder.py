"""A model as a Hugging Face folder, which `transformers` loads unaided.

Weights are read a tensor at a time, so that a large model is held only once.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tinygen import files, formatting
from tinygen.config.schema import Sampling
from tinygen.data.kinds import KINDS, Kind
from tinygen.data.tokenizer import SEPARATOR, Tokenizer, infer_kind, read_backend
from tinygen.errors import TinygenError
from tinygen.hf.architectures import (
    ARCHITECTURES,
    LM_HEAD,
    config_to_spec,
    named_weights,
    spec_to_config,
)
from tinygen.model.decoder import Decoder, ModelSpec

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
SMALL_FILES = (CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_CONFIG_FILE)
DEFAULT_MAX_TOKENS = 200
# GPT-2's files hold its causal mask. We have our own. `attn.c_attn.bias` is a real parameter.
STORED_MASK = re.compile(r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias")


@dataclass(frozen=True)
class Metadata:
    """What a model says about itself, beyond its weights and its tokenizer."""

    kind: Kind
    suppressed_tokens: list[int]  # never drawn; with the separator among them, text has no end
    max_tokens: int = DEFAULT_MAX_TOKENS  # of a sample, unless the user says otherwise
    base_model: str | None = None  # what it was fine-tuned from, in the end; never a path


@dataclass(frozen=True)
class ModelFolder:
    """Everything but the weights, which are read on request."""

    path: Path
    spec: ModelSpec
    tokenizer: Tokenizer
    metadata: Metadata

    @classmethod
    def read(cls, path: Path, hub_name: str | None = None) -> "ModelFolder":
        spec = read_spec(path)
        tokenizer = _read_tokenizer(path, spec)
        return cls(path, spec, tokenizer, _read_metadata(path, spec, tokenizer, hub_name))


def model_files(decoder: Decoder, tokenizer: Tokenizer, metadata: Metadata) -> dict[str, bytes]:
    """The folder's contents."""
    ends = {"bos_token_id": tokenizer.separator, "eos_token_id": tokenizer.separator}
    ours = {"kind": metadata.kind.name, "base_model": metadata.base_model}
    suppressed = metadata.suppressed_tokens
    settings: dict[str, dict[str, Any]] = {
        CONFIG_FILE: spec_to_config(decoder.spec) | ends | {"dtype": "float32", "tinygen": ours},
        GENERATION_FILE: {
            **ends,
            "pad_token_id": tokenizer.separator,
            "do_sample": True,
            "temperature": Sampling().temperature,
            "max_new_tokens": metadata.max_tokens,
            **({"suppress_tokens": suppressed} if suppressed else {}),
        },
        TOKENIZER_CONFIG_FILE: {
            "tokenizer_class": "PreTrainedTokenizerFast",  # or AutoTokenizer uses Qwen's own rules
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": decoder.spec.seq_len,
            "bos_token": SEPARATOR,
            "eos_token": SEPARATOR,
            "pad_token": SEPARATOR,
            "padding_side": "left",
            "split_special_tokens": tokenizer.split_special_tokens,
            "clean_up_tokenization_spaces": False,
        },
    }
    views = named_weights(decoder)
    weights = {name: view.to("cpu", copy=True).contiguous() for name, view in views.items()}
    return {name: files.json_text(value).encode() for name, value in settings.items()} | {
        WEIGHTS_FILE: safetensors.torch.save(weights, metadata={"format": "pt"}),
        TOKENIZER_FILE: tokenizer.to_json().encode(),
    }


def read_spec(folder: Path) -> ModelSpec:
    return config_to_spec(_read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)


def read_decoder(folder: Path, dropout: float = 0.0) -> Decoder:
    """In fp32, whatever float type the files have."""
    spec = read_spec(folder)
    entry = ARCHITECTURES[spec.arch]
    stored = _stored_tensors(folder, entry.prefix)
    _require_room(spec, folder)
    with _Uninitialised():
        decoder = Decoder(spec, dropout)
    views = named_weights(decoder)
    # Of two tied tensors, a file may hold either or both.
    if head := stored.pop(LM_HEAD, None) if spec.tied else None:
        stored.setdefault(f"{entry.prefix}{entry.modules['embedding'][0]}.weight", head)
    _require_same_names(stored, views, folder)
    for name, view in views.items():
        _fill(view, stored[name])
    if head and not torch.equal(head.read().float(), decoder.embedding.weight):
        raise TinygenError(
            f"{head.file} has an unexpected {LM_HEAD}, which is no copy of the embedding. "
            f"If the two are meant to differ, set tie_word_embeddings to false in {CONFIG_FILE}."
        )
    return decoder


def _weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        raise TinygenError(
            f"{folder} has no {WEIGHTS_FILE}. tinygen reads no other weights, since a pickled "
            "file such as pytorch_model.bin can run code. If you trust the model, convert it "
            "with from_pretrained and save_pretrained in transformers."
        )
    match _read_json(folder / INDEX_FILE):
        case {"weight_map": dict(places)} if all(map(_is_shard_name, places.values())):
            return sorted(set(places.values()))
    raise TinygenError(
        f"{folder / INDEX_FILE} should map each tensor to a .safetensors file in the same folder. "
        "Get a fresh copy."
    )


def _read_tokenizer(folder: Path, spec: ModelSpec) -> Tokenizer:
    path = folder / TOKENIZER_FILE
    if not path.exists():
        raise TinygenError(
            f"{folder} has no {TOKENIZER_FILE}. Copy in that of the model it was made from, or "
            "write one with AutoTokenizer's from_pretrained and save_pretrained in transformers."
        )
    backend = read_backend(path)
    if backend.token_to_id(SEPARATOR) is None:
        raise TinygenError(
            f"{path} has no {SEPARATOR}, which tinygen puts between documents. "
            "Run this model with transformers."
        )
    splits = _optional(folder / TOKENIZER_CONFIG_FILE).get("split_special_tokens", False)
    tokenizer = Tokenizer(backend, split_special_tokens=bool(splits))
    if tokenizer.vocab_size > spec.vocab_size:
        raise TinygenError(
            f"{path} has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{spec.vocab_size:,}. Copy in the tokenizer that it was trained with."
        )
    return tokenizer


def _read_metadata(
    folder: Path, spec: ModelSpec, tokenizer: Tokenizer, hub_name: str | None
) -> Metadata:
    generation = _optional(folder / GENERATION_FILE)
    listed = generation.get("suppress_tokens") or []
    max_tokens = generation.get("max_new_tokens") or DEFAULT_MAX_TOKENS
    if not (isinstance(listed, list) and isinstance(max_tokens, int) and max_tokens > 0):
        raise TinygenError(
            f"{folder / GENERATION_FILE}: max_new_tokens should be a count, and suppress_tokens a "
            "list of ids. Correct or remove them."
        )
    # An embedding may be padded to a round size, with rows that stand for no token.
    known = {token for token in listed if type(token) is int and 0 <= token < tokenizer.vocab_size}
    suppressed = [*sorted(known), *range(tokenizer.vocab_size, spec.vocab_size)]

    match _read_json(folder / CONFIG_FILE).get("tinygen"):
        case {"kind": str(name), "base_model": str() | None as base_model} if name in KINDS:
            kind = KINDS[name]
        case _:  # someone else's model, or ours from before format 4
            kind = infer_kind(tokenizer)
            base_model = _optional(folder / files.MANIFEST_FILE).get("base_model")
    return Metadata(kind, suppressed, max_tokens, hub_name or base_model)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise TinygenError(f"{path} is not a valid JSON object. Get a fresh copy.") from None


def _optional(path: Path) -> dict[str, Any]:
    return _read_json(path) if path.exists() else {}


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.endswith(".safetensors")


class _Stored(NamedTuple):
    file: Path
    name: str

    def read(self) -> Tensor:
        # Pages of a mapped file count as memory in use until it is closed, so open it each time.
        with _opened(self.file) as tensors:
            tensor: Tensor = tensors.get_tensor(self.name)
            return tensor


def _stored_tensors(folder: Path, prefix: str) -> dict[str, _Stored]:
    """By full name: a model that was saved without its head lacks the prefix."""
    contents: dict[str, _Stored] = {}
    for file in (folder / name for name in _weight_files(folder)):
        with _opened(file) as tensors:
            names = [name for name in tensors.offset_keys() if not STORED_MASK.fullmatch(name)]
        for name in names:
            full_name = name if name == LM_HEAD else prefix + name.removeprefix(prefix)
            if full_name in contents:
                raise TinygenError(f"{folder} holds the tensor {name} twice. Get a fresh copy.")
            contents[full_name] = _Stored(file, name)
    return contents


def _require_room(spec: ModelSpec, folder: Path) -> None:
    needed, have = torch.float32.itemsize * spec.parameters, psutil.virtual_memory().total
    if needed > have:
        raise TinygenError(
            f"The {spec.parameters:,} parameters of {folder} need {formatting.size(needed)} of "
            f"memory, and this machine has {formatting.size(have)}. Choose a smaller model."
        )


def _require_same_names(
    stored: Mapping[str, _Stored], wanted: Mapping[str, Tensor], folder: Path
) -> None:
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [entry.name for name, entry in stored.items() if name not in wanted],
    }
    if lines := [f"{kind}: {formatting.listing(each, 8)}" for kind, each in faults.items() if each]:
        heading = (
            f"The tensors in {folder} are not those of the language model that its config.json "
            "describes. Get a fresh copy, or choose another model."
        )
        raise TinygenError(formatting.indented(heading, lines))


def _fill(view: Tensor, stored: _Stored) -> None:
    tensor = stored.read()
    if tensor.shape != view.shape:
        fault = f"has the shape {[*tensor.shape]}, where config.json implies {[*view.shape]}"
    elif not tensor.is_floating_point():
        fault = f"holds {tensor.dtype}, not floats"
    elif not view.copy_(tensor).sum().isfinite():
        fault = "holds values that are not finite"
    else:
        return
    raise TinygenError(f"{stored.file}: {stored.name} {fault}. Get an intact, unquantized copy.")


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise TinygenError(
            f"{file} is not a whole safetensors file ({error}). Get a fresh copy; "
            "in a git clone, run `git lfs pull`."
        ) from None


class _Uninitialised(TorchFunctionMode):
    """Skips drawing random weights, which would take longer than reading the real ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
