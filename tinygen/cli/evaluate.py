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
    """Score a model on text: loss and bits per byte, beside bzip2.

    \b
    Examples:
      tinygen eval
      tinygen eval checkpoints/book --data sequel.txt --set data.encoding=cp1252
    """
    from tinygen import api
    from tinygen.config.loading import parse_assignments

    overrides = parse_assignments(assignments or ())
    score, bzip2, primed = api.evaluate(model, data or (), overrides, options.chosen(device))
    if as_json:
        rivals = {"bzip2": bzip2._asdict(), "primed_bzip2": primed and primed._asdict()}
        console.write_json(asdict(score) | {"perplexity": score.perplexity} | rivals)
        return
    lines = {
        "Loss": f"{score.loss:.4f} nats per token, over {score.tokens:,} tokens",
        "Perplexity": f"{score.perplexity:,.2f}",
    }
    if score.bits_per_byte is not None:
        lines["Score"] = f"{score.bits_per_byte:.4f} bits per byte"
    if score.unknown_rate is not None:
        lines["Unknown"] = f"{score.unknown_rate:.2%} of tokens"
    unit = "bits per byte" if bzip2.bits_per_byte else "nats per token"
    lines["bzip2"] = f"{bzip2.bits_per_byte or bzip2.loss:.4f} {unit}"
    if primed:
        lines["bzip2"] += f", or {primed.bits_per_byte or primed.loss:.4f} after the training text"
    console.write("".join(console.labelled(label, text) + "\n" for label, text in lines.items()))
