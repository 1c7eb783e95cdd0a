"""`tinygen report`."""

from pathlib import Path
from typing import Annotated

import typer

from tinygen.cli import console, options


def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Several are compared. Default: the newest run."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="HTML", help="A new file, or an earlier report to replace.")
    ] = Path("report.html"),
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a page on how a run is going.

    \b
    Examples:
      tinygen report
      tinygen report checkpoints/book checkpoints/book-2 --out both.html
    """
    from tinygen import api

    inspections = api.report(runs or (), out, options.chosen(device))
    if as_json:
        verdicts = [{"run": str(each.run.path)} | each.verdict._asdict() for each in inspections]
        console.write_json({"out": str(out), "verdicts": verdicts})
        return
    for each in inspections:
        console.write(f"{each.run.path.name}: {each.verdict.headline}.\n  {each.verdict.reason}\n")
    console.write(f"Wrote {out}\n")
