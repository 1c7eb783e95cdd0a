"""`tinygen eval`."""

from dataclasses import asdict
from typing import Annotated

import typer

from tinygen.cli import console, options


def evaluate(
    model: options.Model = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Text to score. Default: the run's held-out text."),
    ] = None,
    assignments: options.Set = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a model on text: loss, perplexity and bits per byte.

    \b
    Examples:
      tinygen eval
      tinygen eval checkpoints/book --data sequel.txt --set data.encoding=cp1252
    """
    from tinygen import api
    from tinygen.config.loading import parse_assignments

    overrides = parse_assignments(assignments or ())
    score = api.evaluate(model, data or (), overrides, None if device == "auto" else device)
    if as_json:
        console.write_json(asdict(score) | {"perplexity": score.perplexity})
        return
    lines = {
        "Loss": f"{score.loss:.4f} nats per token, over {score.tokens:,} tokens",
        "Perplexity": f"{score.perplexity:,.2f}",
    }
    if score.bits_per_byte is not None:
        lines["Score"] = f"{score.bits_per_byte:.4f} bits per byte"
    if score.unknown_rate is not None:
        lines["Unknown"] = f"{score.unknown_rate:.2%} of tokens"
    console.write("".join(console.labelled(label, text) + "\n" for label, text in lines.items()))
