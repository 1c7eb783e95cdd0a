"""Notes as a picture: time runs along, pitch runs up, and louder is darker."""

import math

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from tinygen.music.events import Note

LINE_SECONDS = 40  # a longer piece wraps, as a score does
MAX_LINES = 12  # and past these, is squeezed
BLACK_KEYS = {1, 3, 6, 8, 10}
MIDDLE_C = 60


def piano_roll(notes: list[Note], prompt_ms: float = 0) -> Figure:
    """What starts before `prompt_ms` is drawn in grey."""
    seconds = max((note.end for note in notes), default=1000) / 1000
    lines = min(math.ceil(seconds / LINE_SECONDS), MAX_LINES)
    span = seconds / lines
    pitches = [note.pitch for note in notes] or [MIDDLE_C]
    keys = range(min(pitches) - 3, max(max(pitches), min(pitches) + 12) + 4)

    figure = Figure(figsize=(12, 0.5 + 2.6 * lines), layout="constrained")
    for line, axes in enumerate(figure.subplots(lines, squeeze=False)[:, 0]):
        start, end = line * span, (line + 1) * span
        _draw_keyboard(axes, keys)
        _draw_notes(
            axes, [n for n in notes if n.start < 1000 * end and n.end > 1000 * start], prompt_ms
        )
        axes.set_xlim(start, end)
    axes.set_xlabel("seconds")
    return figure


def _draw_keyboard(axes: Axes, keys: range) -> None:
    for pitch in keys:
        if pitch % 12 in BLACK_KEYS:
            axes.axhspan(pitch - 0.5, pitch + 0.5, color="0.95", linewidth=0, zorder=0)
    octaves = [pitch for pitch in keys if pitch % 12 == 0]
    axes.set_yticks(octaves, [f"C{pitch // 12 - 1}" for pitch in octaves])
    axes.set_ylim(keys[0] - 0.5, keys[-1] + 0.5)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_notes(axes: Axes, notes: list[Note], prompt_ms: float) -> None:
    bars = [
        [(x / 1000, note.pitch + y) for x, y in corners]
        for note in notes
        for corners in [[(note.start, -0.5), (note.end, -0.5), (note.end, 0.5), (note.start, 0.5)]]
    ]
    shades = [
        colormaps["Greys" if note.start < prompt_ms else "Blues"](0.35 + note.velocity / 200)
        for note in notes
    ]
    axes.add_collection(PolyCollection(bars, facecolors=shades, edgecolors="white", linewidths=0.4))
