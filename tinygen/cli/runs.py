"""`tinygen runs`."""

from tinygen.cli import console, options


def runs(as_json: options.Json = False) -> None:
    """List the runs under checkpoints/, newest first.

    \b
    Example:
      tinygen runs --json
    """
    from tinygen.cli.descriptions import describe_validation, run_as_json
    from tinygen.cli.tables import table
    from tinygen.storage.catalogue import RUNS_FOLDER, list_runs

    found = list_runs()
    if as_json:
        console.write_json([run_as_json(run) for run in found])
        return
    if not found:
        console.say(f"There are no runs in {RUNS_FOLDER}/. Start one with `tinygen train FILE`.")
        return
    rows = [("run", "step", "state", "best", "last started")]
    for run in found:
        best = run.best_scores
        rows.append(
            (
                str(run.path),
                f"{run.step}/{run.config.train.steps}",
                "finished" if run.finished else "unfinished",
                describe_validation(best, run) if best and best.val_loss is not None else "-",
                f"{run.info.last_started.astimezone():%Y-%m-%d %H:%M}",
            )
        )
    console.write(table(rows))
