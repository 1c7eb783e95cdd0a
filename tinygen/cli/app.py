"""The `tinygen` command. Commands import what they need when they run, so help is instant."""

import errno
import sys
from typing import Annotated

import typer

from tinygen import __version__
from tinygen.cli import (
    attention,
    check,
    console,
    evaluate,
    export,
    init,
    process,
    report,
    runs,
    sample,
    tokenize,
    train,
)
from tinygen.errors import TinygenError, UsageError


def _print_version(wanted: bool) -> None:
    if wanted:
        console.write(f"tinygen {__version__}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train a small text generator on your own files.

    \b
    Example:
      tinygen train book.txt
      tinygen sample --prompt "this is a"
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("train")(train.train)
    app.command("sample")(sample.sample)
    app.command("resume")(train.resume)
    app.command("eval")(evaluate.evaluate)
    app.command("report")(report.report)
    app.command("check")(check.check)
    app.command("attention")(attention.attention)
    app.command("export")(export.export)
    app.command("tokenize")(tokenize.tokenize)
    app.command("init")(init.init)
    app.command("runs")(runs.runs)
    return app


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        process.calm_the_collector()
    console.set_up()
    typed = sys.argv[1:] if arguments is None else arguments
    try:
        build_app()(arguments, prog_name="tinygen")
    except TinygenError as error:
        console.say(f"Error: {error}")
        _advise(typed, str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        console.say(f"Error: {_describe(error)}")
        sys.exit(1)
    except SystemExit as leaving:
        if leaving.code == UsageError.exit_code:  # the parser has said why
            _advise(typed)
        raise


def _advise(arguments: list[str], error: str = "") -> None:
    from tinygen.cli.advice import advice_on

    if advice := advice_on(arguments, error):
        console.say(advice)


def _describe(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full ({where}{error.strerror}). Earlier checkpoints are intact: "
            "free some space, then run the command again, with --resume if it was training."
        )
    return f"{where}{error.strerror or error}. Check the path and its permissions."
