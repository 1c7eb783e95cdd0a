"""`tinygen export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tinygen import phrases
from tinygen.cli import console, options


def export(
    export_format: Annotated[
        Literal["hf", "gguf"],
        typer.Option("--format", help="A folder for transformers, or a file for llama.cpp."),
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The new folder or file.")],
    model: options.Model = None,
    dtype: Annotated[
        Literal["f32", "f16"], typer.Option(help="For gguf. f16 halves the file.")
    ] = "f32",
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model out for transformers, llama.cpp or Ollama.

    \b
    Examples:
      tinygen export --format hf --out my-model
      tinygen export checkpoints/book --format gguf --dtype f16 --out book.gguf
    """
    from tinygen import api

    api.export(model, format=export_format, out=out, dtype=dtype, force=force)
    if as_json:
        console.write_json({"out": str(out), "format": export_format, "dtype": dtype})
    else:
        console.write(f"Wrote {phrases.path(out)}\n")
