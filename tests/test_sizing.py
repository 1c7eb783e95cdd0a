"""What `auto` chooses, and how minutes become steps."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import resolved
from hypothesis import given
from hypothesis import strategies as st

import tinygen
from tinygen.config.load import load_config, settings_of
from tinygen.config.schema import AUTO
from tinygen.data.kinds import TEXT
from tinygen.data.tokens import Tokens
from tinygen.runs.metrics import SIDE_JOB_SHARE
from tinygen.training import auto, resume, start
from tinygen.training.auto import model_spec, resolve, windows_per_sequence
from tinygen.training.callbacks import Callbacks
from tinygen.training.trainer import Trainer

sizes = st.floats(1.3, 10).map(lambda digits: int(10**digits))


def auto_for(tokens, device="cpu", **settings):
    """For a corpus of that many tokens and a device, neither of which need exist."""
    train = Tokens(np.broadcast_to(0, tokens), np.array([0, tokens - 1]), 3 * tokens, False)
    vocab_size = min(3264, 257 + int(2.6 * tokens**0.5))
    tokenizer = SimpleNamespace(vocab_size=vocab_size, is_word_level=False)
    summary = SimpleNamespace(format="text")
    corpus = SimpleNamespace(train=train, val=None, tokenizer=tokenizer, summary=summary, kind=TEXT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "pick_device", lambda _: device)
        patch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
        given = load_config("a.txt", {k.replace("__", "."): v for k, v in settings.items()})
        config = resolve(given, corpus)
        assert resolve(config, corpus) == config
    spec = model_spec(config, corpus)
    seen = config.train.steps * config.train.batch_size * config.model.seq_len
    sizes = {"spec": spec, "epochs": seen / tokens, "flops": seen * spec.flops_per_token}
    return SimpleNamespace(config=config, train=config.train, model=config.model, **sizes)


@given(sizes, st.sampled_from(["cpu", "mps", "cuda"]))
def test_any_corpus_gets_a_complete_config_within_the_budget(tokens, device):
    run = auto_for(tokens, device)
    assert AUTO not in settings_of(run.config).values()
    assert run.model.heads == 4
    assert run.train.steps >= 100
    assert run.flops < 1.02 * auto.FLOPS_PER_SECOND[device] * auto.DEFAULT_SECONDS


@given(sizes)
def test_more_minutes_never_give_a_smaller_model_or_less_training(tokens):
    runs = [auto_for(tokens, train__minutes=minutes) for minutes in (1, 3, 10, 600)]
    for less, more in pairwise(runs):
        assert less.spec.parameters <= more.spec.parameters
        assert less.flops <= more.flops


def test_the_more_a_corpus_is_repeated_the_harder_the_model_is_regularised():
    large, medium, small = (auto_for(tokens) for tokens in (10**7, 60_000, 8000))
    assert large.epochs < 1 < medium.epochs < small.epochs
    assert 0 == large.model.dropout < medium.model.dropout < small.model.dropout
    assert 0 == large.train.bpe_dropout < medium.train.bpe_dropout < small.train.bpe_dropout
    assert large.train.weight_decay < medium.train.weight_decay < small.train.weight_decay
    assert small.flops < large.flops / 5


def test_a_zero_that_the_user_wrote_is_kept():
    keys = ("short_window_steps", "bpe_dropout", "weight_decay", "warmup_steps")
    usual = auto_for(60_000)
    zeroed = auto_for(60_000, model__dropout=0, **{f"train__{key}": 0 for key in keys})
    assert all([usual.model.dropout, *(getattr(usual.train, key) for key in keys)])
    assert not any([zeroed.model.dropout, *(getattr(zeroed.train, key) for key in keys)])


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_takes_bf16_only_if_it_is_native_and_the_steps_are_large(
    native, precision, monkeypatch
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert auto_for(10**6).train.precision == precision
    assert auto_for(1000).train.precision == "fp32"


def test_emulated_bf16_is_announced(cli, config, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert "emulates bf16" in cli("train", config, "--set=train.precision=bf16", "--stop-at=1").err


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in steps: 0.2 seconds, or 0.1 with short windows, and 20 more at first."""
    clock, warm = SimpleNamespace(now=0.0), set()
    clock.monotonic = clock.perf_counter = lambda: clock.now
    clock.cost = lambda config, step: 0.2 if windows_per_sequence(config, step) == 1 else 0.1

    def timed_step(trainer):
        cost = clock.cost(trainer.config, trainer.steps_done)
        clock.now += cost + 20 * (cost not in warm)
        warm.add(cost)
        return step(trainer)

    def end_of(run, first):
        """When it would finish, from the step that it was at when its steps were chosen."""
        config = run.config
        steps = sum(clock.cost(config, step) for step in range(first + 1, config.train.steps))
        return clock.now + steps * (1 + SIDE_JOB_SHARE)

    step, clock.end_of = Trainer.step, end_of
    monkeypatch.setattr(Trainer, "step", timed_step)
    for module in (start, resume):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.mark.parametrize("short_steps", [0, 1, 3000])
def test_minutes_allow_for_warming_up_and_for_cheaper_steps(config, short_steps, clock):
    settings = {"train.minutes": 10, "train.short_window_steps": short_steps}
    assert clock.end_of(tinygen.train(config, settings, stop_at=1), 0) == pytest.approx(600, abs=3)


def test_the_minutes_start_when_the_corpus_is_ready(config, clock):
    def slowly(task, done, total):
        clock.now = 1000

    settings, callbacks = {"train.minutes": 2}, Callbacks(on_progress=slowly)
    run = tinygen.train(config, settings, stop_at=1, callbacks=callbacks)
    assert clock.end_of(run, 0) == pytest.approx(1120, abs=2)


@pytest.mark.parametrize("stop_at", [5, None], ids=["paused", "finished"])
def test_minutes_on_resume_are_that_many_more(config, clock, stop_at):
    run = tinygen.train(config, {"model.seq_len": 128}, stop_at=stop_at)
    done, clock.now = run.step, 0
    tinygen.resume(run, {"train.minutes": 3}, stop_at=done + 1)
    assert clock.end_of(run, done) == pytest.approx(180, abs=2)


def test_a_restarted_job_does_not_add_its_minutes_again(config, clock):
    steps = tinygen.train(config, {"train.minutes": 1}, stop_at=1).config.train.steps
    run = tinygen.train(config, {"train.minutes": 1}, resume=True, stop_at=3)
    assert load_config(run.path / "config.yaml").train.steps == steps > 100
    assert tinygen.train("book.txt", {"train.steps": "auto"}, resume=True).step == steps


def test_a_narrow_model_is_not_made_deep_to_compensate(config):
    assert resolved("book.txt", model__width=8).model.layers == 2


def test_auto_fits_the_records_and_any_head_count(folder):
    (folder / "a.txt").write_text("ab\n" * 99 + "x" * 70)
    model = resolved("a.txt", data__format="lines", data__val_fraction=0, model__heads=7).model
    assert model.seq_len == 96
    assert model.width % 14 == 0
