"""Bits per byte against seconds."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from processes import Result

GOAL = 2.120


def plot(plots: dict[str, dict[str, Result]], out: Path) -> None:
    """Each curve is a trainer, and each of its labelled points a whole run."""
    figure = Figure(figsize=(7.5, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for trainer, runs in plots.items():
        points = {label: (run.seconds, run.bits_per_byte) for label, run in runs.items()}
        axes.plot(*zip(*sorted(points.values()), strict=True), marker="o", label=trainer)
        for label, point in points.items():
            offset = (-32, -12) if label == "default" else (4, 6)  # it lies close to one minute
            axes.annotate(label, point, offset, textcoords="offset points", fontsize=8)
    axes.axhline(GOAL, color="grey", linestyle=":", label="nanoGPT, 3 minutes on an A100")
    axes.set(xscale="log", xlabel="seconds, start to exit", ylabel="held-out bits per byte")
    axes.set_xticks(ticks := [3, 10, 30, 100, 300, 1000], map(str, ticks))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out)
