"""A folder with a tokenizer and both encoded splits: a cache entry, or a run's `tokens/`."""

from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from tinygen import files
from tinygen.config.schema import Format
from tinygen.corpus.tokenizer import Tokenizer, read_backend
from tinygen.corpus.tokens import BOUNDS_TYPE, Tokens, id_type

SUMMARY_FILE = "corpus.json"
TOKENIZER_FILE = "tokenizer.json"


class Summary(BaseModel):
    format: Format | None  # None for a mixture of CSV and JSON Lines
    documents: int
    train_bytes: int
    val_bytes: int
    fingerprint: str  # of the text as read
    source_digest: str  # of the files as stored
    unseen_tokens: list[int]  # in the vocabulary, but nowhere in the training split
    split_special_tokens: bool = True
    notes: list[str]
    checksums: dict[str, str]


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def summary(self) -> Summary:
        return Summary.model_validate_json((self.folder / SUMMARY_FILE).read_bytes())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            read_backend(self.folder / TOKENIZER_FILE), self.summary.split_special_tokens
        )

    @cached_property
    def train(self) -> Tokens:
        return self._map("train", self.summary.train_bytes)

    @cached_property
    def val(self) -> Tokens | None:
        tokens = self._map("val", self.summary.val_bytes)
        return tokens if tokens.text_tokens else None

    @property
    def text_bytes(self) -> int:
        return self.summary.train_bytes + self.summary.val_bytes

    @property
    def text_tokens(self) -> int:
        return self.train.text_tokens + (self.val.text_tokens if self.val else 0)

    def find_damage(self) -> str | None:
        try:
            return files.find_damage(self.folder, self.summary.checksums)
        except (FileNotFoundError, ValueError):
            return f"{SUMMARY_FILE} is missing or unreadable"

    def _map(self, side: str, text_bytes: int) -> Tokens:
        ids = np.memmap(self.folder / f"{side}.ids", id_type(self.tokenizer), mode="r")
        bounds = np.memmap(self.folder / f"{side}.bounds", BOUNDS_TYPE, mode="r")
        return Tokens(np.asarray(ids), np.asarray(bounds), text_bytes, self.tokenizer.records)
