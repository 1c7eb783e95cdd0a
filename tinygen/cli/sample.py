"""`tinygen sample`, and where its prompts come from."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from tinygen import files, formatting
from tinygen.cli import console, options
from tinygen.errors import UnusableFileError, UsageError

MAX_COUNT = 1_000_000
MAX_PROMPT_CHARS = 10_000_000


def sample(
    model: options.Model = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Text to continue. May be repeated.")
    ] = None,
    prompt_file: Annotated[
        str | None, typer.Option(metavar="FILE|-", help="A prompt: UTF-8 text, stdin or MIDI.")
    ] = None,
    count: Annotated[
        int, typer.Option(min=1, max=MAX_COUNT, metavar="N", help="Samples for each prompt.")
    ] = 1,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens. Default: 200, or a whole record."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy; higher is wilder. Default: 0.8.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Draw from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Draw from the likeliest that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(metavar="P", help="Drop tokens under P times the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, discourages tokens already used.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="End before this text. May be repeated."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="For the same samples every time.")
    ] = None,
    novel: Annotated[
        bool, typer.Option("--novel", help="Keep only what is not in the corpus, with no repeats.")
    ] = False,
    interactive: Annotated[
        bool, typer.Option("--interactive", help="Keep the model loaded and read a prompt a line.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A new .txt, .json, .jsonl, .csv, .mid or .png file."),
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write text or music with a trained model.

    \b
    Examples:
      tinygen sample --prompt "this is a"
      tinygen sample checkpoints/book --count 3 --temperature 1 --seed 7
      tinygen sample checkpoints/my-midi --prompt-file opening.mid --out tune.mid
    """
    from tinygen import api
    from tinygen.config.load import load_sampling
    from tinygen.data.kinds import MUSIC
    from tinygen.data.readers import format_of

    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
    }
    sampling = load_sampling({k: v for k, v in flags.items() if v is not None}, as_flags=True)
    if interactive and (out or prompt_file == "-"):
        raise UsageError("--interactive uses the terminal, so leave out --out and --prompt-file -.")

    from tinygen.cli.sample_output import Output, TooFewError, is_music_file, require_known_format

    if out:
        require_known_format(out)
    as_music = out is not None and is_music_file(out)
    is_numbered = as_music and count * max(1, len(prompt or ()) + bool(prompt_file)) > 1
    if out and not is_numbered:
        files.refuse_existing(out)
    is_opening = prompt_file is not None and format_of(Path(prompt_file)) == "midi"
    from_file = None
    if prompt_file is not None:
        from_file = _read_opening(Path(prompt_file)) if is_opening else _read_prompt(prompt_file)

    text_model, corpus = api.load_with_corpus(model, options.chosen(device))
    if novel and not corpus:
        raise UsageError("--novel needs the training text, from a run's tokens/. Name a whole run.")
    if text_model.kind is MUSIC:
        if not (out or as_json):
            console.say("These are musical events. To hear them, add --out tune.mid.")
    elif as_music or is_opening:
        raise UsageError(
            f"This model writes text, so it has no use for {out if as_music else prompt_file}. "
            "Name a text file, or a model that was trained on MIDI."
        )
    prompts = list(prompt or ())
    if from_file is not None:  # editors end a file with a newline, which is no part of a record
        prompts.append(from_file.removesuffix("\n") if text_model.kind.is_records else from_file)

    output = Output(text_model, corpus, sampling, novel, as_json, out)
    given = [prompts or [""]] if prompts or not interactive else []
    typed = ([line] for line in _typed_prompts()) if interactive else ()
    fell_short = False
    for texts in chain(given, typed):
        try:
            output.show([text for text in texts for _ in range(count)])
        except (UsageError, TooFewError) as error:
            if not interactive:
                raise
            console.say(f"Error: {error}")  # one prompt should not cost the loaded model
            fell_short |= isinstance(error, TooFewError)
    if fell_short:
        raise typer.Exit(1)


def _read_prompt(name: str) -> str:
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


def _typed_prompts() -> Iterator[str]:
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


def _read_opening(path: Path) -> str:
    from tinygen.music.events import to_events
    from tinygen.music.midi import read_piece

    try:
        piece = read_piece(path)
    except UnusableFileError as error:
        raise UsageError(f"{error}. Give another --prompt-file.") from None
    if piece.drum_tracks:
        console.say(f"Left out {formatting.count(piece.drum_tracks, 'drum track')}.")
    return to_events(piece.notes)
