"""The training loop: take a step, and when they are due, validate and save."""

import time

import torch

from tinygen.config.schema import Device
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run
from tinygen.training import guards
from tinygen.training.recorder import Recorder
from tinygen.training.signals import Interrupted, deferring_signals
from tinygen.training.state import TrainState
from tinygen.training.validation import validated
from tinygen.training.watcher import Watcher

STEPS_PER_READING: dict[Device, int] = {"cpu": 1, "mps": 4, "cuda": 8}


def train_until(last_step: int, state: TrainState, run: Run, watcher: Watcher) -> None:
    recipe, world = state.plan.recipe, state.world
    recorder, signal_number = Recorder(state, run, watcher), 0

    with deferring_signals() as stop:
        while state.step < last_step and not signal_number:
            rows = _take_steps(state, last_step)
            if rows[0].step == 1:
                guards.require_no_leak(state)
            if state.step % recipe.eval_every == 0 or state.step == recipe.steps:
                rows[-1] = validated(rows[-1], state)

            signal_number = int(max(world.gather(stop.signal_number)))  # all stop, or none
            is_leaving = state.step == last_step or bool(signal_number)
            if world.is_leader:
                recorder.record(rows, must_save=is_leaving or state.step % recipe.save_every == 0)
        world.gather(0)  # a launcher kills the rest when one leaves, so wait for the last save

    if signal_number and state.step < recipe.steps:
        raise Interrupted(run, signal_number)


def _take_steps(state: TrainState, last_step: int) -> list[Row]:
    """One, or on a GPU a few: reading a loss makes it drain its queue, so read them together."""
    recipe, first = state.plan.recipe, state.step
    intervals = (recipe.eval_every, recipe.save_every, STEPS_PER_READING[recipe.device])
    next_due = min(first + interval - first % interval for interval in intervals)
    started, shares, tokens = time.perf_counter(), [], []
    while state.step < min(next_due, last_step):
        shares.append(state.update())
        tokens.append(state.last_batch.target_count)
    losses = state.world.add_up(torch.stack(shares).tolist())
    seconds = round((time.perf_counter() - started) / len(losses), 6)

    rows = []
    for step, (loss, count) in enumerate(zip(losses, tokens, strict=True), start=first):
        guards.require_sane_loss(loss)
        lr = recipe.lr * state.schedule.factor(step)
        rows.append(Row(step=step + 1, loss=loss, lr=lr, tokens=count, seconds=seconds))
    return rows
