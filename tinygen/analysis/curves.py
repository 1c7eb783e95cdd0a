"""Loss and speed against the step, for one run or several."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from tinygen.planning.plan import WHOLE_ROWS_EVERY
from tinygen.storage.checkpoint import Manifest
from tinygen.storage.metrics import Row

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
POINTS = 150  # steps are averaged down to this many
WARM_UP_SHARE = 0.05  # of the steps: their loss may run off the top


class History(NamedTuple):
    """The page has the legend, where any script can be shown."""

    rows: list[Row]
    colour: str
    before: Manifest | None = None  # a pretrained model's scores, at step 0


def loss_curves(histories: Sequence[History]) -> Figure:
    """In nats per token, and beside that in bits per byte, which compares across tokenizers."""
    has_bits = any(row.val_bits_per_byte for each in histories for row in each.rows)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    nats, *bits = figure.subplots(1, 1 + has_bits, squeeze=False)[0]
    settled = [0.1]
    for rows, colour, before in histories:
        scored: list[Row | Manifest] = [before, *rows] if before else [*rows]
        steps, losses = _averaged(rows, [row.loss for row in rows])
        nats.plot(steps, losses, color=colour, alpha=0.45, linewidth=1.2)
        held_out = _plot_held_out(nats, {row.step: row.val_loss for row in scored}, colour)
        settled += [*losses[int(WARM_UP_SHARE * len(losses)) :], *held_out]
        for axes in bits:
            _plot_held_out(axes, {row.step: row.val_bits_per_byte for row in scored}, colour)
    nats.set_ylim(top=1.06 * max(settled))
    _dress(nats, "Loss, in nats per token")
    for axes in bits:
        _dress(axes, "Held-out bits per byte")
    return figure


def speed_curves(histories: Sequence[History]) -> Figure:
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    axes = figure.subplots()
    for rows, colour, _ in histories:
        steps, tokens = _averaged(rows, [row.tokens for row in rows])
        _, seconds = _averaged(rows, [max(row.seconds, 1e-6) for row in rows])
        axes.plot(steps, np.divide(tokens, seconds), color=colour, linewidth=1.2)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _dress(axes, "Tokens per second")
    return figure


def _plot_held_out(axes: Axes, by_step: dict[int, float | None], colour: str) -> list[float]:
    scores = {step: score for step, score in by_step.items() if score is not None}
    if scores:
        best = min(scores, key=scores.__getitem__)
        axes.plot([*scores], [*scores.values()], "o-", color=colour, markersize=3.5)
        axes.plot(best, scores[best], "*", color=colour, markersize=16, markeredgecolor="white")
    return [*scores.values()]


def _averaged(rows: list[Row], values: Sequence[float]) -> tuple[list[float], list[float]]:
    rounds = len(rows) // (WHOLE_ROWS_EVERY * POINTS) + 1  # each with its short and whole rows
    size = 1 if len(rows) <= POINTS else WHOLE_ROWS_EVERY * rounds
    groups = [slice(first, first + size) for first in range(0, len(rows), size)]
    return [rows[group][-1].step for group in groups], [fmean(values[group]) for group in groups]


def _dress(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
