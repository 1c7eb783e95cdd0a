"""Every word that reaches the terminal passes through here."""

import io
import json
import logging
import os
import re
import shutil
import sys
import textwrap
from contextlib import suppress
from typing import Any, TextIO, cast

from tqdm import tqdm

from tinygen.phrases import inert

TO_COPY = re.compile(r"`[^`\n]*`|--set \S+|(?<=: )(?:tinygen|pip) .*")


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an ASCII console must not end a run
            stream.reconfigure(errors="backslashreplace")
    for stream in (sys.stdin, sys.stdout):
        # Windows gives pipes and files a legacy code page, which holds few of the world's scripts.
        is_piped = isinstance(stream, io.TextIOWrapper) and not stream.isatty()
        if is_piped and "PYTHONIOENCODING" not in os.environ:
            cast(io.TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("tinygen")
    logger.handlers = [_Notices()]
    logger.setLevel(logging.INFO if is_leader() else logging.ERROR)


def is_leader() -> bool:
    """Of the processes that torchrun starts, only the first speaks."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK") == "0"


def say(message: str = "") -> None:
    """On stderr, above any progress bar. Nor may a closed terminal end a run."""
    with suppress(OSError):
        tqdm.write(wrapped(inert(message), width_of(sys.stderr)), file=sys.stderr)


def write(text: str) -> None:
    """On stdout: exactly as it is into a pipe or a file, and made harmless on a terminal."""
    sys.stdout.write(inert(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_json(value: Any) -> None:
    write(json.dumps(value) + "\n")


def width_of(stream: TextIO) -> int | None:
    """None unless it is a terminal: a line in a log stays whole."""
    return shutil.get_terminal_size().columns if stream.isatty() else None


def wrapped(message: str, width: int | None) -> str:
    """Broken between words, but never within what the user may want to copy."""
    if width is None:
        return message
    lines = []
    for line in TO_COPY.sub(lambda match: match[0].replace(" ", "\0"), message).split("\n"):
        indent = " " * (len(line) - len(line.lstrip(" ")))
        lines += textwrap.wrap(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ) or [""]
    return "\n".join(lines).replace("\0", " ")


def labelled(label: str, text: str) -> str:
    return f"{label:<12}{text}"


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
