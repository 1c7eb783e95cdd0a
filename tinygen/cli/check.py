"""`tinygen check`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tinygen.cli import console, options
from tinygen.errors import TinygenError, UsageError

if TYPE_CHECKING:
    from tinygen.analysis.broken_masks import Trial

SAMPLE_CHARS = 44
MORAL = """
Losses are in nats per token of held-out text. Teacher-forced, a model is given
the whole text at once, and a wrong mask lets it read its answers. Token by
token, as in sampling, there are none.
"""


def check(
    model: options.Model = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Train four tiny models, three with a broken mask.")
    ] = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Prove that no position sees its future.

    \b
    Examples:
      tinygen check
      tinygen check --demo
    """
    from tinygen import api

    if demo and model:
        raise UsageError(f"--demo trains its own models, so leave out {model}.")
    if demo:
        _demonstrate(as_json)
        return
    findings = api.check(model, options.chosen(device))
    passed = all(finding.passed for finding in findings)
    if as_json:
        console.write_json({"passed": passed, "checks": [each._asdict() for each in findings]})
    else:
        for each in findings:
            console.write(
                f"{'pass' if each.passed else 'FAIL'}  {each.claim}\n      {each.evidence}\n"
            )
    if not passed:
        raise TinygenError(
            "This model's scores cannot be trusted. The fault is in tinygen or PyTorch, not in "
            "your data: see whether --device cpu fails too, and report it."
        )


def _demonstrate(as_json: bool) -> None:
    from tinygen.analysis.broken_masks import MASKS, trials
    from tinygen.cli.tables import table

    console.say(f"Training {len(MASKS)} tiny models on the Python reference, for about a minute.")
    done = []
    for trial in trials():
        done.append(trial)
        console.say(f"{len(done)}/{len(MASKS)}  mask: {trial.mask}")
    if as_json:
        verdicts = [{"findings": [each._asdict() for each in t.findings]} for t in done]
        console.write_json([t._asdict() | v for t, v in zip(done, verdicts, strict=True)])
        return
    heading = ("mask", "teacher-forced", "token by token", "sample", "verdict")
    console.write(table([heading, *map(_row, done)], "<>>", width=console.width_of(sys.stdout)))
    console.write(MORAL)


def _row(trial: "Trial") -> tuple[str, ...]:
    failed = [finding for finding in trial.findings if not finding.passed]
    return (
        trial.mask,
        f"{trial.teacher_forced_loss:.2f}",
        f"{trial.token_by_token_loss:.2f}",
        " ".join(trial.sample.split())[:SAMPLE_CHARS],
        f"FAIL: {failed[0].evidence}" if failed else "pass",
    )
