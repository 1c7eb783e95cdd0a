"""From logits to the next token, for a batch of samples that do not affect each other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tinygen.config.schema import Sampling
from tinygen.inference.prompts import Prompt

ByToken = NDArray[np.float64]  # (B, V)


class Sampler:
    """Each sample has its own random stream, so it comes out the same in any batch."""

    def __init__(
        self,
        sampling: Sampling,
        prompts: Sequence[Prompt],
        seeds: Sequence[np.random.SeedSequence],
        vocab_size: int,
        never: list[int],
        separator: int,
    ) -> None:
        self.separator = separator
        self.owed = np.array([prompt.min_tokens for prompt in prompts])  # before each may end
        self.sampling = sampling
        self.streams = [np.random.default_rng(seed) for seed in seeds]
        self.seen = np.zeros((len(prompts), vocab_size), bool)
        # Added to the logits: zero, or minus infinity for a token that may not be drawn.
        self.lasting_bar = np.zeros((1, vocab_size))
        self.lasting_bar[:, never] = -np.inf
        self.bar = self.lasting_bar.repeat(len(prompts), axis=0)
        for row, prompt in enumerate(prompts):
            self.seen[row, prompt.penalised] = True
            if prompt.first_choices is not None:
                self.bar[row, ~np.isin(np.arange(vocab_size), prompt.first_choices)] = -np.inf

    def __call__(self, logits: ByToken) -> list[int]:
        logits = penalise_repeats(logits, self.seen, self.sampling.repetition_penalty) + self.bar
        self.bar = self.lasting_bar
        if self.owed.any():
            logits[self.owed > 0, self.separator] = -np.inf
            self.owed -= self.owed > 0
        tokens: list[int]
        if self.sampling.is_greedy:
            tokens = logits.argmax(axis=1).tolist()
        else:
            totals = odds(logits, self.sampling).cumsum(axis=1)
            tokens = [  # past every total but the last lies the last token
                int(row[:-1].searchsorted(stream.random() * row[-1], side="right"))
                for row, stream in zip(totals, self.streams, strict=True)
            ]
        for row, token in enumerate(tokens):
            self.seen[row, token] = True
        return tokens


def penalise_repeats(logits: ByToken, seen: NDArray[np.bool_], penalty: float) -> ByToken:
    if penalty == 1:
        return logits
    return np.where(seen, np.where(logits > 0, logits / penalty, logits * penalty), logits)


def odds(logits: ByToken, sampling: Sampling) -> ByToken:
    """Each token's chance against the likeliest's, after temperature, top-k, top-p and min-p."""
    weights: ByToken = logits - logits.max(axis=1, keepdims=True)
    with np.errstate(over="ignore"):  # a temperature near zero
        weights /= sampling.temperature
    np.exp(weights, out=weights)
    if sampling.top_k or sampling.top_p < 1:
        order = np.argsort(-weights, axis=1, kind="stable")
        ranked = np.take_along_axis(weights, order, axis=1)
        ranked[:, sampling.top_k or ranked.shape[1] :] = 0
        likelier = ranked.cumsum(axis=1) - ranked
        ranked[likelier >= sampling.top_p * ranked.sum(axis=1, keepdims=True)] = 0
        np.put_along_axis(weights, order, ranked, axis=1)
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    return weights
