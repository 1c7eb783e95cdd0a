"""The sampler sorts no ids, and must still draw exactly what a plain ranking would."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygen.config.schema import Sampling
from tinygen.inference.sampling import draw

DRAWS = 2000


def plain_probabilities(logits, sampling):
    weights = [math.exp((logit - max(logits)) / sampling.temperature) for logit in logits]
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[: sampling.top_k]
    kept, likelier, total = np.zeros(len(logits)), 0.0, 0.0
    for token in ranked:
        total += weights[token]
    for token in ranked:
        if likelier < sampling.top_p * total and weights[token] >= sampling.min_p:
            kept[token] = weights[token]
        likelier += weights[token]
    return kept / kept.sum()


@given(
    logits=st.lists(st.sampled_from([-math.inf, -2, -0.5, 0, 0.25, 1, 3]), max_size=12),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.5, 1, 7]),
        top_k=st.none() | st.integers(2, 14),
        top_p=st.sampled_from([0.013, 0.37, 0.5, 0.93, 1]),
        min_p=st.sampled_from([0, 0.1, 0.7, 1]),
    ),
)
def test_evenly_spaced_draws_fall_as_the_probabilities_do_ties_included(logits, sampling):
    logits = [*logits, 0]
    uniforms = [(i + 0.5) / DRAWS for i in range(DRAWS)]
    tokens = draw(np.array([logits] * DRAWS, np.float32), sampling, uniforms)
    shares = np.bincount(tokens, minlength=len(logits)) / DRAWS
    expected = plain_probabilities(logits, sampling)
    assert shares == pytest.approx(expected, abs=1.01 / DRAWS)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.999}, {"min_p": 0.01}])
def test_the_most_extreme_draws_are_still_allowed_tokens(options):
    logits = np.array([[-math.inf, 1, 0, -math.inf]] * 2, np.float32)
    assert draw(logits, Sampling(**options), [0, math.nextafter(1, 0)]) == [1, 2]
