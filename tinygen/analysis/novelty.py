"""Draws samples again until they owe nothing verbatim to the training text."""

from collections.abc import Sequence

import numpy as np

from tinygen.analysis.copying import Copied, TrainingText
from tinygen.config.schema import Sampling
from tinygen.inference.text_model import Sample, TextModel

TRIES = 20


def renewed(
    drawn: Sequence[tuple[Sample, Copied]],
    model: TextModel,
    sampling: Sampling,
    text: TrainingText,
    seeds: np.random.Generator,
) -> list[tuple[Sample, Copied]]:
    """Where no try is new, the least copied one stands. One `seeds` serves all of a command's
    batches, so that they do not redraw the same samples."""
    best, retries = list(drawn), 0 if sampling.is_greedy else TRIES - 1
    for seed in seeds.integers(2**63, size=retries).tolist():
        stale = [place for place, (_, copied) in enumerate(best) if not copied.is_new]
        if not stale:
            break
        prompts = [best[place][0].prompt for place in stale]
        samples = [*model.samples(prompts, sampling.model_copy(update={"seed": seed}))]
        for place, sample, copied in zip(stale, samples, text.find(samples), strict=True):
            if _debt(copied) < _debt(best[place][1]):
                best[place] = sample, copied
    return best


def _debt(copied: Copied) -> tuple[bool, float]:
    return bool(copied.exact), copied.share
