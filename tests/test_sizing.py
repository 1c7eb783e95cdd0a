"""What `auto` chooses, and how minutes become steps."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import plan_of
from hypothesis import given
from hypothesis import strategies as st

from tinygen.config.loading import load_config
from tinygen.corpus.tokens import Tokens
from tinygen.launching import timing
from tinygen.model import devices
from tinygen.planning import sizing
from tinygen.training.state import TrainState
from tinygen.training.world import World

sizes = st.floats(1.3, 10).map(lambda digits: int(10**digits))


def plan_for(tokens, device="cpu", precision="fp32", **settings):
    """For a corpus of that many tokens, which need not exist."""
    train = Tokens(np.broadcast_to(0, tokens), np.array([0, tokens - 1]), 3 * tokens, False)
    vocabulary = SimpleNamespace(vocab_size=min(3264, 257 + int(2.6 * tokens**0.5)))
    summary = SimpleNamespace(format="text")
    corpus = SimpleNamespace(train=train, val=None, tokenizer=vocabulary, summary=summary)
    config = load_config("a.txt", {k.replace("__", "."): v for k, v in settings.items()})
    return sizing.make_plan(config, corpus, device, precision)


def flops(plan):
    return plan.epochs * len(plan.corpus.train.ids) * plan.shape.flops_per_token


@given(sizes, st.sampled_from(["cpu", "mps", "cuda"]))
def test_any_corpus_gets_a_valid_plan_within_the_budget(tokens, device):
    plan = plan_for(tokens, device)
    assert plan.config.model.heads == 4
    assert plan.recipe.steps >= 100
    assert flops(plan) < 1.02 * sizing.FLOPS_PER_SECOND[device] * sizing.DEFAULT_SECONDS


@given(sizes)
def test_more_minutes_never_give_a_smaller_model_or_less_training(tokens):
    plans = [plan_for(tokens, train__minutes=minutes) for minutes in (1, 3, 10, 600)]
    for less, more in pairwise(plans):
        assert less.shape.parameters <= more.shape.parameters
        assert flops(less) <= flops(more)


def test_the_more_a_corpus_is_repeated_the_harder_the_model_is_regularised():
    large, medium, small = (plan_for(tokens) for tokens in (10**7, 60_000, 8000))
    assert large.epochs < 1 < medium.epochs < small.epochs
    assert 0 == large.dropout < medium.dropout < small.dropout
    assert 0 == large.recipe.bpe_dropout < medium.recipe.bpe_dropout < small.recipe.bpe_dropout
    assert large.recipe.weight_decay < medium.recipe.weight_decay < small.recipe.weight_decay
    assert flops(small) < flops(large) / 5


def test_a_zero_that_the_user_wrote_is_kept():
    keys = ("short_window_steps", "bpe_dropout", "weight_decay", "warmup_steps")
    auto = plan_for(60_000)
    zeroed = plan_for(60_000, model__dropout=0, **{f"train__{key}": 0 for key in keys})
    assert all([auto.dropout, *(getattr(auto.recipe, key) for key in keys)])
    assert not any([zeroed.dropout, *(getattr(zeroed.recipe, key) for key in keys)])


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_takes_bf16_only_if_it_is_native_and_the_steps_are_large(
    native, precision, monkeypatch
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    fastest = devices.pick_precision(None, "cpu")
    assert plan_for(10**6, precision=fastest).recipe.precision == precision
    assert plan_for(1000, precision=fastest).recipe.precision == "fp32"


def test_emulated_bf16_is_announced(cli, config, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert "emulates bf16" in cli("train", config, "--set=train.precision=bf16", "--stop-at=1").err


@pytest.mark.parametrize("short_steps", [0, 1, 3000])
def test_minutes_allow_for_warming_up_and_for_cheaper_steps(config, short_steps, monkeypatch):
    plan = plan_of(config, train__steps=4000, train__short_window_steps=short_steps)
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    warm = set()

    def cost(step):
        return 0.2 if plan.windows_per_row(step) == 1 else 0.1

    def update(state):
        clock.now += cost(state.step) + 20 * (cost(state.step) not in warm)
        warm.add(cost(state.step))
        state.step += 1
        return torch.zeros(())

    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(TrainState, "update", update)
    steps = timing.steps_until(600, plan, World())
    training = steps * np.mean([cost(step) for step in range(4000)])
    assert clock.now + training * (1 + timing.SIDE_JOB_SHARE) == pytest.approx(600, rel=0.01)


def test_a_narrow_model_is_not_made_deep_to_compensate(config):
    assert plan_of("book.txt", model__width=8).shape.layers == 2


def test_auto_fits_the_records_and_any_head_count(folder):
    (folder / "a.txt").write_text("ab\n" * 99 + "x" * 70)
    plan = plan_of("a.txt", data__format="lines", data__val_fraction=0, model__heads=7)
    assert plan.shape.seq_len == 96
    assert plan.shape.width % 14 == 0
