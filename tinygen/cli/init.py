"""`tinygen init`."""

from pathlib import Path
from typing import Annotated

import typer

from tinygen import files
from tinygen.cli import console
from tinygen.errors import TinygenError, UsageError

CONFIG = Path("config.yaml")


def init(
    corpus: Annotated[
        str | None,
        typer.Argument(
            metavar="CORPUS",
            help="A file, folder, glob or URL. Default: the built-in Python reference.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write a short, commented config.yaml.

    \b
    Example:
      tinygen init book.txt
    """
    from tinygen.config.template import starter_config
    from tinygen.corpus.builtin import PYTHON_REFERENCE
    from tinygen.corpus.survey import glance_at

    if CONFIG.exists():
        raise UsageError(f"{CONFIG} already exists. Edit it, or rename it first.")
    source, music = corpus or PYTHON_REFERENCE, False
    try:
        music = glance_at(source) == "midi"
    except (TinygenError, OSError) as problem:  # the corpus may be still to come
        console.say(f"Put this right before training: {problem}")
    files.write_text(CONFIG, starter_config(source, music))
    console.write(f"Wrote {CONFIG}. To train: tinygen train {CONFIG}\n")
