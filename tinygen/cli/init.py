"""`tinygen init`."""

from pathlib import Path
from typing import Annotated

import typer

from tinygen import files
from tinygen.cli import console
from tinygen.errors import UsageError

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
    from tinygen.corpus.sources import is_music

    if CONFIG.exists():
        raise UsageError(f"{CONFIG} already exists. Edit it, or rename it first.")
    source = corpus or PYTHON_REFERENCE
    files.write_text(CONFIG, starter_config(source, music=is_music(source)))
    console.write(f"Wrote {CONFIG}. To train: tinygen train {CONFIG}\n")
