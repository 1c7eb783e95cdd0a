"""`tinygen attention`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from tinygen import files
from tinygen.cli import console, options
from tinygen.errors import UsageError

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


def attention(
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="Up to 64 tokens.")],
    model: options.Model = None,
    layer: Annotated[int, typer.Option(min=1, metavar="N", help="Counting from 1.")] = 1,
    head: Annotated[int, typer.Option(min=1, metavar="N", help="Counting from 1.")] = 1,
    out: Annotated[
        Path | None, typer.Option(metavar="PNG", help="Also draw every head, in this new file.")
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Show what each token of a prompt attends to.

    \b
    Examples:
      tinygen attention --prompt "this is a prompt"
      tinygen attention --prompt "this is a prompt" --layer 2 --head 3 --out heads.png
    """
    from tinygen import api

    if out:
        files.refuse_existing(out)
        if out.suffix.lower() not in PICTURE_SUFFIXES:
            raise UsageError(f"--out {out} should end in {' or '.join(PICTURE_SUFFIXES)}.")
    seen = api.attention(model, prompt, options.chosen(device))
    seen.require_head(layer, head)
    weights = seen.weights[layer - 1, head - 1].tolist()
    if as_json:
        console.write_json(
            {"layer": layer, "head": head, "tokens": seen.labels, "weights": weights}
        )
    else:
        layers, heads = seen.weights.shape[:2]
        console.say(f"Layer {layer} of {layers}, head {head} of {heads}. Each row adds up to one.")
        if seen.first_head_is_wired and layer == head == 1:
            console.say("This head is wired to look one token back in any prompt. Try --head 2.")
        console.write(_triangle(seen.labels, weights))
    if out:
        from tinygen.analysis.attention_picture import attention_picture

        with files.staged(out) as draft:
            attention_picture(seen, layer, head).savefig(draft, format=out.suffix[1:], dpi=130)
        console.say(f"Wrote {out}")


def _triangle(labels: list[str], weights: list[list[float]]) -> str:
    """The future is left blank only if its weight really is zero."""
    from tinygen.cli.tables import table

    rows = [
        [f"{weight:.2f}" if weight or key <= query else "" for key, weight in enumerate(row)]
        for query, row in enumerate(weights)
    ]
    align = "<" + ">" * len(labels)
    wide = table([["", *labels], *([a, *b] for a, b in zip(labels, rows, strict=True))], align)
    if max(map(len, wide.splitlines())) <= shutil.get_terminal_size((120, 0)).columns:
        return wide
    numbers = [str(number) for number in range(1, len(labels) + 1)]
    narrow = [
        [f"{number:>2} {label}", *(cell.removeprefix("0")[:3] for cell in row)]
        for number, label, row in zip(numbers, labels, rows, strict=True)
    ]
    return table([["", *numbers], *narrow], align, gap=1)
