"""Draws the pictures of causal-mask.md, from the masks that the model itself builds."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor

from tinygen.model.masks import Mask, causal_mask, left_padding

DOCS = Path(__file__).resolve().parent.parent
HIDDEN, SEEN = "#e8e8e8", "#0072b2"
WORDS = ["this", "is", "a", "short", "prompt"]


def one_pass() -> Figure:
    inputs, targets = WORDS[:-1], WORDS[1:]
    figure = Figure(figsize=(10.4, 3), layout="constrained")
    right, wrong = figure.subplots(1, 2)
    _draw(right, "With the mask", causal_mask(4, 4), inputs)
    _draw(wrong, "Without it", torch.ones(4, 4), inputs)
    for row, target in enumerate(targets):
        for axes in (right, wrong):
            axes.text(3.7, row, f"predicts “{target}”", va="center")
        if row + 1 < len(inputs):
            wrong.text(row + 1, row, "answer", color="white", ha="center", va="center", size=8)
    return figure


def padding() -> Figure:
    words, segments = ["pad", "pad", *WORDS[:4]], left_padding([4, 6], 6)[:1]
    everything, triangle = torch.ones(6, 6, dtype=torch.bool), causal_mask(6, 6)
    figure = Figure(figsize=(9.6, 3.4), layout="constrained")
    causal, padded, both = figure.subplots(1, 3)
    _draw(causal, "Causal mask", _visible(triangle, None), words)
    _draw(padded, "Padding mask: an encoder's", _visible(everything, segments), words)
    _draw(both, "Both: a decoder's", _visible(triangle, segments), words)
    return figure


def records_and_cache() -> Figure:
    figure = Figure(figsize=(7.4, 3.6), layout="constrained")
    packed, cached = figure.subplots(1, 2, width_ratios=[7, 6])
    letters, segments = ["start", *"Ada", "start", *"Bo"], torch.tensor([[0, 0, 0, 0, 1, 1, 1]])
    _draw(packed, "Two records in one row", _visible(causal_mask(7, 7), segments), letters)
    newest = Mask(queries=2, keys=5, segments=None).visible()
    _draw(cached, "Two new tokens, three cached", newest, WORDS)
    return figure


def _visible(triangle: Tensor, segments: Tensor | None) -> Tensor:
    return Mask(len(triangle), len(triangle), segments).within_segments(triangle).squeeze()


def _draw(axes: Axes, title: str, visible: Tensor, keys: list[str]) -> None:
    rows, columns = visible.shape
    colours = ListedColormap([HIDDEN, SEEN])
    axes.pcolormesh(
        range(columns), range(rows), visible.float(), cmap=colours, vmin=0, vmax=1, ec="white"
    )
    axes.set_title(title, pad=10, weight="bold", size=11)
    axes.set_xticks(range(columns), keys, size=9)
    axes.set_yticks(range(rows), keys[-rows:], size=9)
    axes.set_aspect("equal")
    axes.invert_yaxis()
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


if __name__ == "__main__":
    for picture in (one_pass, padding, records_and_cache):
        name = picture.__name__.replace("_", "-")
        picture().savefig(DOCS / f"images/mask-{name}.png", dpi=110, bbox_inches="tight")
