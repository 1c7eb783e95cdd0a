import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygen.corpus import batches
from tinygen.corpus.batches import IGNORED, TrainingBatches, scoring_batches
from tinygen.corpus.tokens import Tokens

lengths = st.lists(st.integers(1, 40), min_size=1, max_size=12)
seq_lens = st.integers(2, 16)
seeds = st.integers(0, 1000)


def numbered(lengths, records):
    """Each token's id is its place, so that a batch shows where it came from."""
    bounds = np.cumsum([0, *(length + 1 for length in lengths)])
    return Tokens(np.arange(bounds[-1] + 1), bounds, sum(lengths), records)


def targets(batch):
    return batch.targets[batch.targets != IGNORED].tolist()


@given(lengths, seq_lens, seeds)
def test_every_token_of_text_is_a_target_about_once_an_epoch(lengths, seq_len, seed):
    tokens = numbered(lengths, records=False)
    size = len(tokens.ids) - 1
    stream = TrainingBatches(tokens, seq_len, math.ceil(size / seq_len), seed)
    for epoch in range(3):
        counts = Counter(targets(stream[epoch]))
        assert set(counts) == set(range(1, size + 1))
        assert counts.total() < size + seq_len
        assert (stream[epoch].targets == stream[epoch].inputs + 1).all()


@given(lengths, seq_lens, seeds, st.sampled_from([3, 1000]))
def test_every_token_of_a_record_is_a_target_once_an_epoch(monkeypatch, lengths, seq_len, seed, n):
    monkeypatch.setattr(batches, "RECORDS_PER_PASS", n)
    tokens = numbered(lengths, records=True)
    stream, step = TrainingBatches(tokens, seq_len, 1, seed), 0
    for _ in range(3):
        seen = []
        while len(seen) < len(tokens.ids) - 1:
            seen += targets(stream[step])
            step += 1
        assert sorted(seen) == tokens.ids[1:].tolist()


@given(lengths, seq_lens, seeds)
def test_a_segment_is_one_stretch_of_one_record_and_whole_if_it_fits(lengths, seq_len, seed):
    tokens = numbered(lengths, records=True)
    batch = TrainingBatches(tokens, seq_len, 20, seed)[0]
    assert ((batch.segments == batches.PADDING) == (batch.targets == IGNORED)).all()
    for inputs, wanted, segments in zip(batch.inputs, batch.targets, batch.segments, strict=True):
        for segment in set(segments) - {batches.PADDING}:
            places = inputs[segments == segment]
            record = np.searchsorted(tokens.bounds, places[0], side="right") - 1
            start, end = tokens.bounds[record : record + 2]
            assert places.tolist() == list(range(places[0], places[-1] + 1))
            assert (wanted[segments == segment] == places + 1).all()
            assert places[-1] < end
            assert end - start > seq_len or len(places) == end - start


@given(lengths, seq_lens, st.integers(1, 5), st.booleans())
def test_scoring_takes_each_token_once_and_in_order(lengths, seq_len, batch_size, records):
    tokens = numbered(lengths, records)
    scored = [t for batch in scoring_batches(tokens, seq_len, batch_size) for t in targets(batch)]
    assert scored == [t for t in tokens.ids[1:] if records or t not in tokens.bounds]


@pytest.mark.parametrize("records", [False, True])
def test_a_batch_depends_on_seed_and_step_alone(records):
    def stream(seed):
        return TrainingBatches(numbered([5, 30, 9, 17] * 5, records), 8, 4, seed)

    walked = stream(0)
    in_order = [walked[step].inputs.tolist() for step in range(40)]
    for step in (39, 9, 0, 21):
        assert stream(0)[step].inputs.tolist() == in_order[step] == walked[step].inputs.tolist()
    assert stream(1)[0].inputs.tolist() != in_order[0]


@pytest.mark.parametrize("records", [False, True])
def test_windows_fall_elsewhere_in_later_epochs(records):
    stream = TrainingBatches(numbered([3, 100, 5, 77], records), 16, 200, seed=0)
    assert len(set(stream[0].inputs[:, 0])) > 3 * 190 / 16
