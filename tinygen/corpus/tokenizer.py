"""Text to ids and back. All of its behaviour is in tokenizer.json, so other runtimes agree."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers.decoders import DecodeStream

from tinygen.corpus.events import EVENTS
from tinygen.errors import TinygenError

SEPARATOR = "<|endoftext|>"
PROBE = " Aa  é\t聪🙂\n\n[x]"  # text that only a lossless tokenizer gives back unchanged


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, split_special_tokens: bool = True) -> None:
        # In our own models, "<|endoftext|>" is ordinary text. This flag does not survive saving.
        backend.encode_special_tokens = self.split_special_tokens = split_special_tokens
        self.backend = backend
        self.vocab: dict[str, int] = backend.get_vocab()
        self.vocab_size = max(self.vocab.values()) + 1
        self.separator = self.vocab[SEPARATOR]

    def to_json(self) -> str:
        return str(self.backend.to_str())

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [
            each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def encode_prompt(self, text: str) -> list[int]:
        """As `encode`, after the separator that opens a record if the model writes records."""
        return list(self.backend.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    @cached_property
    def records(self) -> bool:
        return self.encode_prompt("") == [self.separator]

    @cached_property
    def music(self) -> bool:
        return self.vocab.keys() >= EVENTS.keys()

    @cached_property
    def lossless(self) -> bool:
        """Only then can a loss be stated per byte."""
        return self.decode(self.encode(PROBE)) == PROBE

    @cached_property
    def unknown(self) -> int | None:
        """The id that stands for words outside the vocabulary, if there is one."""
        if self.lossless:
            return None
        model = json.loads(self.to_json())["model"]
        return self.vocab.get(model.get("unk_token"), model.get("unk_id"))

    @cached_property
    def merges(self) -> dict[int, tuple[int, int]]:
        """The two tokens that each merged one was made from. Only BPE has any."""
        model, vocab = json.loads(self.to_json())["model"], self.vocab
        prefix = model.get("continuing_subword_prefix") or ""
        merged = {a + b.removeprefix(prefix): (a, b) for a, b in model.get("merges", ())}
        return {vocab[whole]: (vocab[a], vocab[b]) for whole, (a, b) in merged.items()}

    def unknown_words(self, text: str) -> list[str]:
        encoding = self.backend.encode(text)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return list(dict.fromkeys(text[a:b] for token, (a, b) in spans if token == self.unknown))

    def foreign_characters(self, text: str, unseen_tokens: Collection[int]) -> list[str]:
        """Those with a byte that occurs in none of the other tokens."""
        seen = set(
            "".join(
                name
                for name, i in self.vocab.items()
                if i not in unseen_tokens and name != SEPARATOR
            )
        )
        spelling = {
            char: "".join(self.backend.encode(char, add_special_tokens=False).tokens)
            for char in dict.fromkeys(text)
        }
        return [char for char, symbols in spelling.items() if not seen.issuperset(symbols)]

    def extensions(self, token: int) -> list[int]:
        """The tokens that begin as this one does, itself included."""
        start = str(self.backend.id_to_token(token))
        return [i for name, i in self.vocab.items() if name.startswith(start) and name != SEPARATOR]


class TextStream:
    """Decodes token by token, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.stream = DecodeStream(skip_special_tokens=False)
        self.ids: list[int] = []
        self.emitted = 0

    def add(self, token: int) -> str:
        self.ids.append(token)
        text: str = self.stream.step(self.tokenizer.backend, token) or ""
        self.emitted += len(text)
        return text

    def flush(self) -> str:
        return self.tokenizer.decode(self.ids)[self.emitted :]


def read_backend(path: Path) -> tokenizers.Tokenizer:
    """Less the settings that would drop, pad or vary a text's tokens."""
    try:
        backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        reason = re.sub("^Cannot instantiate.*?: ", "", str(error))
        raise TinygenError(
            f"{path} is not a tokenizer.json ({reason}). `tinygen tokenize --out` writes one."
        ) from None
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return backend
