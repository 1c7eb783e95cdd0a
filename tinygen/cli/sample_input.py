"""Where prompts come from, besides --prompt: a file, standard input, or the keyboard."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from tinygen.cli import console
from tinygen.errors import UsageError

MAX_PROMPT_CHARS = 10_000_000


def read_prompt(name: str) -> str:
    """A file, or - for standard input."""
    try:
        source = sys.stdin.fileno() if name == "-" else name
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(MAX_PROMPT_CHARS + 1)
    except UnicodeError:
        raise UsageError(f"--prompt-file {name} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_PROMPT_CHARS:
        raise UsageError(
            f"--prompt-file {name} is over {MAX_PROMPT_CHARS:,} characters. Give its end."
        )
    return text


def typed_prompts() -> Iterator[str]:
    """One a line, until Ctrl-D."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):  # Windows has line editing without it
        import readline  # noqa: F401
    console.say("Type a prompt, or Ctrl-D to leave.")
    try:
        while True:
            yield input("prompt> ")
    except EOFError:
        pass
    finally:  # after Ctrl-C too, the shell's prompt gets a line of its own
        console.say()
