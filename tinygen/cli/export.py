"""`tinygen export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tinygen import phrases
from tinygen.cli import console, options


def export(
    out: Annotated[Path, typer.Option(metavar="PATH", help="The new folder or file.")],
    model: options.Model = None,
    export_format: Annotated[
        Literal["hf", "gguf"] | None,
        typer.Option(
            "--format",
            help="A folder for transformers, or a file for llama.cpp. Default: as --out suggests.",
        ),
    ] = None,
    dtype: Annotated[
        Literal["f32", "f16"], typer.Option(help="For gguf. f16 halves the file.")
    ] = "f32",
    force: Annotated[bool, typer.Option("--force", help="Overwrite files at --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model out for transformers, llama.cpp or Ollama.

    \b
    Examples:
      tinygen export --out my-model
      tinygen export checkpoints/book --dtype f16 --out book.gguf
    """
    from tinygen import api
    from tinygen.storage.destination import format_for

    export_format = format_for(out, export_format, dtype)
    api.export(model, out=out, format=export_format, dtype=dtype, force=force)
    if as_json:
        console.write_json({"out": str(out), "format": export_format, "dtype": dtype})
    else:
        kind = "a GGUF file" if export_format == "gguf" else "a Hugging Face folder"
        console.write(f"Wrote {phrases.path(out)}, {kind}.\n")
