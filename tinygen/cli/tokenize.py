"""`tinygen tokenize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tinygen import files, phrases
from tinygen.cli import console, options

if TYPE_CHECKING:
    from tinygen.corpus.prepared import Corpus

EXAMPLE_TOKENS = 24


def tokenize(
    sources: options.ConfigOrCorpus,
    assignments: options.Set = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the tokenizer, for tokenizer.path.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run the tokenizer step alone, and show what it made.

    \b
    Example:
      tinygen tokenize book.txt --set tokenizer.vocab_size=2000 --out tokenizer.json
    """
    from tinygen import api
    from tinygen.cli.descriptions import describe_corpus
    from tinygen.cli.display import Display
    from tinygen.config.loading import parse_assignments

    if out:
        files.refuse_existing(out)
    with Display() as display:
        corpus = api.tokenize(sources, parse_assignments(assignments or ()), display.progress)
    if out:
        files.write_text(out, corpus.tokenizer.to_json())
        console.say(f"Wrote {out}. To use it, set tokenizer.path.")

    if as_json:
        console.write_json(
            {
                "documents": corpus.summary.documents,
                "bytes": corpus.text_bytes,
                "val_bytes": corpus.summary.val_bytes,
                "tokens": corpus.text_tokens,
                "vocab_size": corpus.tokenizer.vocab_size,
                "bytes_per_token": corpus.text_bytes / corpus.text_tokens,
                "fingerprint": corpus.summary.fingerprint,
                "example": _example(corpus),
            }
        )
    else:
        example = phrases.inert("|".join(_example(corpus))).replace("\n", "\\n")
        lines = [*describe_corpus(corpus), console.labelled("Example", example)]
        console.write("\n".join(lines) + "\n")


def _example(corpus: "Corpus") -> list[str]:
    """The first tokens as text. A token that ends inside a character shows as empty."""
    from tinygen.corpus.tokenizer import TextStream

    stream = TextStream(corpus.tokenizer)
    return [stream.add(token) for token in corpus.train.document(0)[:EXAMPLE_TOKENS].tolist()]
