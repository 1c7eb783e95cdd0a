"""The training loop: update, and when they are due, validate, preview and save."""

import math
import time

import torch

from tinygen.config.schema import Device
from tinygen.inference.scoring import Score, score_of, total_nats
from tinygen.inference.text_model import TextModel
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run
from tinygen.training.signals import Interrupted, deferring_signals
from tinygen.training.state import DivergedError, TrainState, require_sane_loss
from tinygen.training.trend import Trend
from tinygen.training.watcher import Watcher

MAX_UNSAVED_SECONDS = 120
STEPS_PER_READING: dict[Device, int] = {"cpu": 1, "mps": 4, "cuda": 8}
PREVIEWS = 4
PREVIEW_TOKENS = 32


def train_until(last_step: int, state: TrainState, run: Run, watcher: Watcher) -> None:
    recipe, world = state.plan.recipe, state.world
    trend = Trend(run.metrics)
    best = scores.val_loss if (scores := run.best_scores) and scores.step else None
    saved_at, signal_number = time.monotonic(), 0

    with deferring_signals() as stop:
        while state.step < last_step and not signal_number:
            *earlier, row = _update(state, last_step)
            if state.step == len(earlier) + 1:  # these were the first steps
                state.require_no_leak()
            score = None
            if state.step % recipe.eval_every == 0 or state.step == recipe.steps:
                score = _validate(state, row)
                row.preview = _preview(state)
            signal_number = int(max(world.gather(stop.signal_number)))  # all stop, or none

            if world.is_leader:
                for each in earlier:
                    run.metrics.append(each, durable=False)
                    watcher.stepped(each)
                is_best = row.val_loss is not None and (best is None or row.val_loss < best)
                is_due = state.step % recipe.save_every == 0 or state.step == last_step
                is_overdue = time.monotonic() - saved_at > MAX_UNSAVED_SECONDS
                if is_best or is_due or is_overdue or signal_number:
                    _save(state, run, row, score)
                    best, saved_at = row.val_loss if is_best else best, time.monotonic()
                else:
                    run.metrics.append(row, durable=False)
                watcher.stepped(row)
                trend.follow(row)
        world.gather(0)  # a launcher kills the rest when one leaves, so wait for the last save
    if signal_number and state.step < recipe.steps:
        raise Interrupted(run, signal_number)


def _update(state: TrainState, last_step: int) -> list[Row]:
    """Take a few steps, and only then read their losses, which makes a GPU drain its queue."""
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
        require_sane_loss(loss)
        lr = recipe.lr * state.schedule.factor(step)
        rows.append(Row(step=step + 1, loss=loss, lr=lr, tokens=count, seconds=seconds))
    return rows


def _validate(state: TrainState, row: Row) -> Score | None:
    plan, world, score = state.plan, state.world, None
    state.require_sane_weights()
    if val := plan.corpus.val:
        nats = sum(world.gather(total_nats(state.decoder, val, world.rank, world.size)))
        if not math.isfinite(nats):
            raise DivergedError("the validation loss is not finite")
        score = score_of(nats, val, plan.corpus.tokenizer)
        row.val_loss = score.loss
        row.val_bits_per_byte = score.bits_per_byte
        row.val_unknown_rate = score.unknown_rate
    return score


def _preview(state: TrainState) -> str | None:
    """At the first validation in each quarter of the run, however often those come."""
    plan = state.plan
    steps, previous = plan.recipe.steps, state.step - plan.recipe.eval_every
    if not state.world.is_leader or state.step * PREVIEWS // steps == previous * PREVIEWS // steps:
        return None
    model = TextModel(state.decoder, plan.corpus.tokenizer, plan.sample_rules)
    prompts = [""] * (4 if plan.corpus.train.records else 1)
    return "\n".join(model.generate_many(prompts, max_tokens=PREVIEW_TOKENS, seed=plan.given.seed))


def _save(state: TrainState, run: Run, row: Row, score: Score | None) -> None:
    """In this order, a crash at any point leaves a checkpoint with all of its rows."""
    state.require_sane_weights()
    run.metrics.append(row, durable=True)
    manifest = state.plan.manifest(state.step, state.schedule.start, score)
    Checkpoint.write(run.checkpoint_path(state.step), manifest, state.files())
    run.prune()
