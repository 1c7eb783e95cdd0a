"""`tinygen train` and `tinygen resume`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tinygen import phrases
from tinygen.cli import console, options, process

if TYPE_CHECKING:
    from tinygen.storage.run import Run
    from tinygen.training.watcher import Watcher

MANY_UNKNOWN = 0.2  # of the held-out tokens


def train(
    sources: options.ConfigOrCorpus,
    assignments: options.Set = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder. Default: checkpoints/NAME."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the newest run of this name, or --out.")
    ] = False,
    stop_at: options.StopAt = None,
    as_json: options.Json = False,
) -> None:
    """Train a model. Ctrl-C saves and pauses.

    \b
    Examples:
      tinygen train book.txt
      tinygen train config.yaml --set train.minutes=10
      tinygen train config.yaml --resume
    """
    from tinygen import api
    from tinygen.config.loading import parse_assignments

    overrides = parse_assignments(assignments or ())
    _show(
        lambda watcher: api.train(
            sources, overrides, out=out, resume=resume, stop_at=stop_at, watcher=watcher
        ),
        as_json,
    )


def resume(
    run: Annotated[
        Path | None,
        typer.Argument(
            metavar="RUN|CHECKPOINT",
            help="Default: the newest run. An older checkpoint branches into a new run.",
            show_default=False,
        ),
    ] = None,
    assignments: options.Set = None,
    stop_at: options.StopAt = None,
    as_json: options.Json = False,
) -> None:
    """Continue a run from its latest checkpoint.

    \b
    Examples:
      tinygen resume
      tinygen resume checkpoints/book --set train.steps=2000
    """
    from tinygen import api
    from tinygen.config.loading import parse_assignments

    overrides = parse_assignments(assignments or ())
    _show(lambda watcher: api.resume(run, overrides, stop_at=stop_at, watcher=watcher), as_json)


def _show(training: Callable[["Watcher"], "Run"], as_json: bool) -> None:
    from tinygen.cli.display import Display
    from tinygen.training.signals import Interrupted

    process.reuse_freed_memory()
    try:
        with Display() as display:
            run = training(display.watcher)
    except Interrupted as interruption:
        _report(interruption.run, as_json)
        raise typer.Exit(128 + interruption.signal_number) from None
    except KeyboardInterrupt:
        console.say("Stopped. Whatever was saved stands: `tinygen resume` goes on from there.")
        raise typer.Exit(130) from None
    _report(run, as_json)


def _report(run: "Run", as_json: bool) -> None:
    from tinygen.cli.descriptions import describe_validation, run_as_json

    if not console.is_leader():
        return
    path, best = phrases.argument(run.path), run.best_scores
    tokenizer = run.corpus.tokenizer
    kind = "pieces" if tokenizer.music else "text"
    if not run.finished:
        console.say(f"Saved at step {run.step:,}. To continue: tinygen resume {path}")
    if as_json:
        console.write_json(run_as_json(run))
        return
    if best and best.step and best.val_loss is not None:
        console.write(
            f"Best: {describe_validation(best, run)} on held-out {kind}, at step {best.step:,}.\n"
        )
        if (before := run.pretrained_scores) and before.val_loss:
            gain = 1 - best.val_loss / before.val_loss
            verdict = f"{gain:.1%} lower" if gain > 0 else "no better: try a lower train.lr"
            if (before.val_unknown_rate or 0) > MANY_UNKNOWN:  # predicting those is easy, and idle
                verdict = "no measure, as it lacks so many of the words: train a fresh model"
            console.write(
                f"Against {describe_validation(before, run)} before, that is {verdict}.\n"
            )
    flags = "--count 10" if tokenizer.records else '--prompt "this is a"'
    flags = "--out tune.mid" if tokenizer.music else flags
    console.write(f"To sample: tinygen sample {path} {flags}\n")
