"""Arguments and flags that several commands share."""

from typing import Annotated, Literal

import typer

ConfigOrCorpus = Annotated[
    list[str],
    typer.Argument(
        metavar="CONFIG|CORPUS",
        help="A YAML config; or files, folders, globs or URLs to train on.",
        show_default=False,
    ),
]
Model = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A run (its best checkpoint), a checkpoint, a Hugging Face folder or hf:OWNER/NAME. "
        "Default: the newest run.",
        show_default=False,
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated."),
]
StopAt = Annotated[
    int | None,
    typer.Option(min=1, metavar="STEP", help="Save and pause here. The schedule is unchanged."),
]
Device = Annotated[Literal["auto", "cpu", "cuda", "mps"], typer.Option(help="Where to compute.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def chosen(device: Device) -> Literal["cpu", "cuda", "mps"] | None:
    return None if device == "auto" else device
