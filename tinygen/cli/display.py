"""Shows preparation and training: bars on a terminal, plain lines into a pipe."""

import statistics
import sys
import time
from collections import deque
from typing import Any, Self

from tqdm import tqdm

from tinygen import phrases
from tinygen.cli import console
from tinygen.cli.descriptions import describe_plan, describe_validation
from tinygen.planning.plan import SIDE_JOB_SHARE, Plan
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run
from tinygen.training.watcher import Watcher

SECONDS_BETWEEN_LINES = 10
STEPS_BEFORE_ESTIMATE = 5
PREVIEW_CHARS = 160


class Display:
    def __init__(self) -> None:
        self.is_terminal = sys.stderr.isatty()
        self.bar: tqdm[Any] | None = None
        self.task = ""
        self.recent: deque[Row] = deque(maxlen=20)
        self.last_line_at = time.monotonic()
        self.watcher = Watcher(self.progress, self.planned, self.stepped)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_bar()

    def progress(self, task: str, done: int, total: int | None) -> None:
        if self.is_terminal:
            if task != self.task or self.bar is None:
                self._close_bar()
                self.task = task
                self.bar = tqdm(desc=task, total=total, unit="B", unit_scale=True, leave=False)
            self.bar.update(done - self.bar.n)
        elif self._line_is_due():
            of = f" of {phrases.size(total)}" if total else ""
            console.say(f"{task}: {phrases.size(done)}{of}")

    def planned(self, plan: Plan, run: Run, processes: int) -> None:
        self._close_bar()
        self.run, self.steps = run, plan.recipe.steps
        console.say(describe_plan(plan, run, processes))
        if self.is_terminal:
            # Short of the full width, or an echoed ^C would wrap and strand the bar.
            layout = "{percentage:3.0f}% |{bar:16}| {n}/{total}  {desc}"
            self.bar = tqdm(
                total=self.steps,
                initial=run.step,
                bar_format=layout,
                dynamic_ncols=True,
                leave=False,
            )

    def stepped(self, row: Row) -> None:
        self.recent.append(row)
        seconds = statistics.median(row.seconds for row in self.recent)
        left = phrases.duration((self.steps - row.step) * seconds * (1 + SIDE_JOB_SHARE))
        loss = statistics.fmean(row.loss for row in self.recent)
        status = f"loss {loss:.3f}  {row.tokens / seconds:,.0f} tokens/s  {left} left"
        step = f"step {row.step:>{len(str(self.steps))}}/{self.steps}"

        if len(self.recent) == STEPS_BEFORE_ESTIMATE:
            console.say(console.labelled("Time", f"about {left}"))
        if self.bar is not None:
            self.bar.set_description_str(status, refresh=False)
            self.bar.update()
        if row.val_loss is not None:
            shown = f"loss {loss:.3f}" if self.bar is not None else status
            console.say(f"{step}  {shown}  validation {describe_validation(row, self.run)}")
            self.last_line_at = time.monotonic()
        elif self.bar is None and (self._line_is_due() or row.step == self.steps):
            console.say(f"{step}  {status}")
        if row.preview:
            lines = (" ".join(line.split()) for line in row.preview.splitlines())
            width = console.width_of(sys.stderr) or PREVIEW_CHARS
            console.say(("  > " + " / ".join(filter(None, lines)))[:width])

    def _line_is_due(self) -> bool:
        if is_due := time.monotonic() - self.last_line_at > SECONDS_BETWEEN_LINES:
            self.last_line_at = time.monotonic()
        return is_due

    def _close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
