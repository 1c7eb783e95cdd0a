"""Users' text in a plot: as written, never as mathematics, and never as empty boxes."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import matplotlib
from matplotlib.font_manager import FontEntry, findSystemFonts, fontManager, get_font

log = logging.getLogger(__name__)

DEFAULT_FAMILY = "DejaVu Sans"  # comes with matplotlib


def lettered(texts: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The texts, with code points for what cannot be drawn, and the style to draw them in."""
    families = {char: _family_with(char) for char in sorted(set("".join(texts)))}
    is_for_browser = matplotlib.rcParams["svg.fonttype"] == "none"
    drawable = {c for c in families if c.isprintable() and (families[c] or is_for_browser)}
    shown = ["".join(c if c in drawable else f"<U+{ord(c):X}>" for c in text) for text in texts]
    needed = dict.fromkeys([DEFAULT_FAMILY, *filter(None, families.values()), "sans-serif"])
    return shown, {"fontfamily": [*needed], "parse_math": False}


def mention_missing_fonts(texts: Sequence[str]) -> None:
    if any(char.isprintable() and not _family_with(char) for char in "".join(texts)):
        log.warning(
            "Characters that no usable font has are drawn as <U+...>. Install one that has them, "
            "such as Noto Sans CJK, or for emoji the black and white Noto Emoji or Symbola."
        )


@contextmanager
def lettered_by_the_browser() -> Iterator[None]:
    """An SVG then holds its text as text, and a browser has fonts for every script and emoji."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


@cache
def _family_with(char: str) -> str | None:
    if char.isascii():
        return DEFAULT_FAMILY
    for font in _regular_fonts():
        with suppress(OSError):  # uninstalled since matplotlib listed it
            if get_font(font.fname).get_char_index(ord(char)):
                return font.name
    return None


@cache
def _regular_fonts() -> list[FontEntry]:
    # matplotlib lists the fonts once, and so would miss one that was installed on our advice.
    for path in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
        with suppress(OSError, RuntimeError):  # it cannot use colour emoji, for one
            fontManager.addfont(path)
    regular = [
        font
        for font in fontManager.ttflist
        # Last Resort draws every character, as a box.
        if (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
    ]
    return sorted(regular, key=lambda f: (f.name != DEFAULT_FAMILY, "Sans" not in f.name, f.name))
