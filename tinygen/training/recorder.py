"""What the leading process does with finished steps: log them, save them, and say so."""

import time

from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run
from tinygen.training import guards
from tinygen.training.state import TrainState
from tinygen.training.trend import Trend
from tinygen.training.watcher import Watcher

MAX_UNSAVED_SECONDS = 120


class Recorder:
    def __init__(self, state: TrainState, run: Run, watcher: Watcher) -> None:
        self.state, self.run, self.watcher = state, run, watcher
        self.trend = Trend(run.metrics)
        best = run.best_scores
        self.best_loss = best.val_loss if best and best.step else None  # step 0 is no rival
        self.saved_at = time.monotonic()

    def record(self, rows: list[Row], must_save: bool) -> None:
        """The last row is the state's own step. A new best is saved too, and so is a long wait."""
        *earlier, row = rows
        for each in earlier:
            self.run.metrics.append(each, durable=False)
            self.watcher.stepped(each)

        loss, best = row.val_loss, self.best_loss
        is_best = loss is not None and (best is None or loss < best)
        if must_save or is_best or time.monotonic() - self.saved_at > MAX_UNSAVED_SECONDS:
            self._save(row)
        else:
            self.run.metrics.append(row, durable=False)
        if is_best:
            self.best_loss = loss
        self.watcher.stepped(row)
        self.trend.follow(row)

    def _save(self, row: Row) -> None:
        """In this order, a crash at any point leaves a checkpoint with all of its rows."""
        state, run = self.state, self.run
        guards.require_sane_weights(state)
        run.metrics.append(row, durable=True)
        manifest = state.plan.manifest(state.step, state.schedule.start, row.scores)
        Checkpoint.write(run.checkpoint_path(state.step), manifest, state.files())
        run.prune()
        self.saved_at = time.monotonic()
