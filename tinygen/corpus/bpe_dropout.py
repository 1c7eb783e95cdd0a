"""BPE dropout: spell some tokens as their two parts, so that no two epochs are quite alike."""

from functools import cached_property

import numpy as np

from tinygen.corpus.batches import IGNORED, Array, Batch
from tinygen.corpus.tokenizer import Tokenizer

NO_PART = -1


class BpeDropout:
    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer, self.seed = tokenizer, seed

    @cached_property
    def parts(self) -> Array:
        """(V, 2): what each token was merged from."""
        parts = np.full((self.tokenizer.vocab_size, 2), NO_PART)
        for token, pair in self.tokenizer.merges.items():
            parts[token] = pair
        return parts

    def __call__(self, batch: Batch, step: int, rate: float) -> Batch:
        """The same text in more tokens. What no longer fits falls off the end of its row."""
        random = np.random.default_rng([self.seed, step, 1])  # the 1 sets it apart from shuffling
        whole = batch.targets  # (B, T)
        parts = self.parts[np.maximum(whole, 0)]  # (B, T, 2)
        is_split = (random.random(whole.shape) < rate) & (whole != IGNORED) & (parts[..., 0] >= 0)
        unsplit = np.stack([whole, np.full_like(whole, NO_PART)], axis=-1)
        slots = np.where(is_split[..., None], parts, unsplit).reshape(len(whole), -1)  # (B, 2T)
        used = np.argsort(slots == NO_PART, axis=1, kind="stable")[:, : whole.shape[1]]

        targets = np.take_along_axis(slots, used, axis=1)
        inputs = np.hstack([batch.inputs[:, :1], np.maximum(targets[:, :-1], 0)])
        if batch.segments is None:
            return Batch(inputs, targets, None)
        return Batch(inputs, targets, np.take_along_axis(batch.segments, used // 2, axis=1))
