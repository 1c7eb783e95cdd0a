"""Which files make up a Hugging Face folder, and what its small ones say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinygen.corpus.tokenizer import SEPARATOR, Tokenizer, read_backend
from tinygen.errors import TinygenError
from tinygen.model.shape import Shape
from tinygen.storage.model_config import CONFIG_FILE, read_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
CARD_FILE = "README.md"
EXPORTED_FILES = (
    CARD_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    WEIGHTS_FILE,
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
)
SAMPLE_TOKENS = 200


@dataclass(frozen=True)
class SampleRules:
    """What generation_config.json says."""

    never: list[int]  # tokens that are not drawn; with the separator among them, text has no end
    max_tokens: int  # unless the user says otherwise


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        raise TinygenError(
            f"{folder} has no {WEIGHTS_FILE}. tinygen reads no other weights, since a pickled "
            "file such as pytorch_model.bin can run code. If you trust the model, convert it "
            "with from_pretrained and save_pretrained in transformers."
        )
    match read_json(folder / INDEX_FILE):
        case {"weight_map": dict(places)} if all(map(_is_shard_name, places.values())):
            return sorted(set(places.values()))
    raise TinygenError(
        f"{folder / INDEX_FILE} should map each tensor to a .safetensors file in the same folder. "
        "Get a fresh copy."
    )


def read_tokenizer(folder: Path, shape: Shape) -> Tokenizer:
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
    if tokenizer.vocab_size > shape.vocab_size:
        raise TinygenError(
            f"{path} has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{shape.vocab_size:,}. Copy in the tokenizer that it was trained with."
        )
    return tokenizer


def read_rules(folder: Path, shape: Shape, tokenizer: Tokenizer) -> SampleRules:
    generation = _optional(folder / GENERATION_FILE)
    suppressed = generation.get("suppress_tokens") or []
    max_tokens = generation.get("max_new_tokens") or SAMPLE_TOKENS
    if not (isinstance(suppressed, list) and isinstance(max_tokens, int) and max_tokens > 0):
        raise TinygenError(
            f"{folder / GENERATION_FILE}: max_new_tokens should be a count, and suppress_tokens a "
            "list of ids. Correct or remove them."
        )
    # An embedding may be padded to a round size, with rows that stand for no token.
    never = {*suppressed, *range(tokenizer.vocab_size, shape.vocab_size)}
    return SampleRules([token for token in range(shape.vocab_size) if token in never], max_tokens)


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.endswith(".safetensors")


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
