"""Attention as pictures: one head through the mask's three stages, and all heads side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from numpy.typing import NDArray

from tinygen.analysis.attention import Attention
from tinygen.analysis.lettering import lettered, mention_missing_fonts

WIDTH = 13  # inches
MASKED = "#e8e8e8"
WEIGHTS = colormaps["Blues"].with_extremes(bad=MASKED)
SCORES = colormaps["RdBu"].with_extremes(bad=MASKED)
MOST_WITH_NUMBERS = 12  # tokens
MOST_LABELS = 110  # that fit side by side across the picture
MAX_LABEL_CHARS = 14


def attention_picture(attention: Attention, layer: int, head: int) -> Figure:
    mention_missing_fonts(attention.labels)
    heights = [WIDTH / 3 + 0.7, _grid_height(attention)]
    figure = Figure(figsize=(WIDTH, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_stages(top, attention, layer, head)
    bottom.suptitle("The weights of every head, shaded by their square root", fontsize=14)
    _draw_every_head(bottom, attention)
    return figure


def every_head(attention: Attention) -> Figure:
    figure = Figure(figsize=(WIDTH, _grid_height(attention)), layout="constrained")
    _draw_every_head(figure, attention)
    return figure


def _grid_height(attention: Attention) -> float:
    layers, heads = attention.weights.shape[:2]
    return float(min((WIDTH - 1.5) * layers / max(heads, 3), 3 * WIDTH) + 1.5)


def _draw_stages(figure: FigureBase, attention: Attention, layer: int, head: int) -> None:
    figure.suptitle(f"Layer {layer}, head {head}: each row looks at the columns", fontsize=14)
    scores, weights = (each[layer - 1, head - 1] for each in (attention.scores, attention.weights))
    visible, size = attention.visible[layer - 1], len(attention.labels)
    limit = float(np.abs(scores).max()) or 1
    as_scores = {"cmap": SCORES, "vmin": -limit, "vmax": limit}
    as_weights = {"cmap": WEIGHTS, "vmin": 0, "vmax": 1}
    stages: list[tuple[str, NDArray[Any], dict[str, Any], str]] = [
        ("1. Scores: query · key / √D", scores, as_scores, ".1f"),
        ("2. The future at minus infinity", np.where(visible, scores, -np.inf), as_scores, ".1f"),
        ("3. Weights, after softmax", weights, as_weights, ".2f"),
    ]
    for axes, (title, values, colours, digits) in zip(figure.subplots(1, 3), stages, strict=True):
        image = axes.imshow(values, **colours)
        axes.set_title(title, fontsize=11)
        _label(axes, attention.labels, range(size), range(size), points=min(10, 220 / size))
        if size <= MOST_WITH_NUMBERS:
            _write_values(axes, values, digits, is_dark=lambda v, c=colours: v > 0.55 * c["vmax"])
        else:
            figure.colorbar(image, shrink=0.5, pad=0.01)


def _write_values(
    axes: Axes, values: NDArray[Any], digits: str, is_dark: Callable[..., bool]
) -> None:
    for (row, column), value in np.ndenumerate(values):
        text = (
            "−∞" if np.isinf(value) else format(value, digits).replace("-", "−") if value else "0"
        )
        colour = "white" if np.isfinite(value) and is_dark(abs(value)) else "0.2"
        size = min(11, 84 / len(values))
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=size)


def _draw_every_head(figure: FigureBase, attention: Attention) -> None:
    """As one image, since GPT-2 XL has 1,200 heads."""
    layers, heads, size, _ = attention.weights.shape
    pitch = size + max(1, size // 10)
    tiles = np.zeros((layers, heads, pitch, pitch, 4))  # what is left over is transparent
    shown = np.where(attention.visible[:, None], attention.weights, np.nan)
    tiles[:, :, :size, :size] = WEIGHTS(np.sqrt(shown))  # the root keeps small weights in sight
    axes = figure.subplots()
    axes.imshow(
        tiles.swapaxes(1, 2).reshape(layers * pitch, heads * pitch, 4), interpolation="nearest"
    )

    is_legible = max(heads, layers / 3) * pitch <= MOST_LABELS
    rows, columns = (
        [tile * pitch + token for tile in range(count) for token in range(size) if is_legible]
        for count in (layers, heads)
    )
    _label(axes, attention.labels, rows, columns, points=min(10, 700 / (heads * pitch)))
    top, right = axes.secondary_xaxis("top"), axes.secondary_yaxis("right")
    for side, name, count in ((top, "head", heads), (right, "layer", layers)):
        names = [f"{name} {n}" if heads <= 12 or n == 1 else str(n) for n in range(1, count + 1)]
        side.set_ticks(np.arange(count) * pitch + (size - 1) / 2, names)
        side.tick_params(length=0)
        side.spines[:].set_visible(False)


def _label(
    axes: Axes, labels: list[str], rows: Sequence[int], columns: Sequence[int], points: float
) -> None:
    short = [t if len(t) <= MAX_LABEL_CHARS else t[: MAX_LABEL_CHARS - 1] + "…" for t in labels]
    texts, style = lettered(short)
    style["fontsize"] = max(1, points)
    axes.set_yticks(rows, texts * (len(rows) // len(texts)), **style)
    axes.set_xticks(columns, texts * (len(columns) // len(texts)), rotation=90, **style)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
