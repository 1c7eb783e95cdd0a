"""Reopens a run, so that its latest checkpoint, metrics and config agree on where it stands.

Nothing on disk changes until every reason to refuse has been ruled out.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tinygen import files, phrases
from tinygen.config.loading import Settings, settings_of, validate
from tinygen.config.schema import Config
from tinygen.corpus.progress import Progress
from tinygen.errors import UsageError
from tinygen.launching import changes
from tinygen.launching.starting import new_run
from tinygen.planning import pretrained
from tinygen.planning.plan import run_name
from tinygen.planning.planner import plan_for_this_machine
from tinygen.storage import catalogue, claiming
from tinygen.storage.checkpoint import Checkpoint, Manifest
from tinygen.storage.run import Run, step_of
from tinygen.training.world import World

log = logging.getLogger(__name__)

CHOSEN_AFRESH_TO_EXTEND = (
    *("train.lr", "train.muon_lr", "train.weight_decay", "train.bpe_dropout", "model.dropout"),
    *("train.eval_every", "train.save_every"),
)


def reopened_or_new_run(
    config: Config, out: Path | None, world: World, progress: Progress
) -> AbstractContextManager[Run]:
    """For `train --resume`: `out`, or the newest run of the config's name, if there is one."""
    runs = [Run(out)] if out else catalogue.list_runs(run_name(config), strict=True)
    if runs and runs[0].exists():
        return reopened_run(runs[0], settings_of(config, written_only=True), world.size)
    log.warning(f"There is no run {out or run_name(config)} to resume, so one starts.")
    return new_run(config, out, world, progress)


@contextmanager
def reopened_run(target: Run | Checkpoint, written: Settings, processes: int) -> Iterator[Run]:
    """The run stays locked until the context ends. `written` holds the keys the user gave."""
    run = catalogue.run_of(target)
    if run is None:
        raise UsageError(
            f"{target.path} is not inside a run, which holds the tokens and the settings. "
            "It can be sampled; to resume, bring the whole run folder."
        )
    run.sound_corpus()
    if isinstance(target, Checkpoint) and not (run.latest and run.latest.samefile(target.path)):
        with _branched(run, target, changes.accepted(run, written), processes) as branch:
            yield branch
        return

    with run.lock():
        taken = changes.accepted(run, changes.edits_to_config_file(run) | written)
        saved, damaged = run.resume_point()
        before = settings_of(run.config)
        config = _replan(run, before, taken, saved)
        run.set_aside(damaged)
        if not saved:
            log.warning(
                f"{phrases.path(run.path)} has no sound checkpoint, so it goes from step 0."
            )
        if run.step != config.train.steps:
            _report(run, before, config, saved, processes)
            changes.report_corpus_drift(run, config)
            run.record(config, run.info.asked | _news(taken, before), processes)
        run.metrics.replace_with(run.metrics, last_step=run.step)
        run.prune()
        yield run


@contextmanager
def _branched(run: Run, start: Checkpoint, taken: Settings, processes: int) -> Iterator[Run]:
    """Going on from an older checkpoint would overwrite what came after, so make a new run."""
    saved = start.require_sound(with_state=True)
    before = settings_of(run.config) | saved.settings
    config = _replan(run, before, taken, saved)
    if saved.step == config.train.steps:
        raise UsageError(
            f"{start.path} ends a schedule. To branch from it, set train.steps higher."
        )
    earlier = (c for c in run.ranked() if step_of(c.path) < saved.step and not c.find_damage(True))

    with claiming.claim(run_name(config), out=None, parent=run.path.parent) as branch:
        log.warning(
            f"Step {saved.step:,} is not the latest of {phrases.path(run.path)}, "
            f"so this branches into {phrases.path(branch.path)}."
        )
        _report(run, before, config, saved, processes)
        files.link_folder(run.corpus.folder, branch.corpus.folder)
        branch.metrics.replace_with(run.metrics, last_step=saved.step)
        files.link_folder(start.path, branch.checkpoint_path(saved.step))
        for kept in {next(earlier, None), run.step_zero if saved.step else None}:
            if kept:
                files.link_folder(kept.path, branch.path / kept.path.name)
        branch.record(config, run.info.asked | _news(taken, before), processes)
        yield branch


def _replan(run: Run, before: Settings, taken: Settings, saved: Manifest | None) -> Config:
    asked = run.info.asked | taken
    settings: Settings = before | {key: asked.get(key) for key in changes.MACHINE_KEYS} | taken
    steps = settings["train.steps"]
    if saved and steps != saved.schedule_end:
        if steps <= saved.step:
            raise UsageError(
                f"train.steps is {steps:,}, but the run is already at step {saved.step:,}. "
                "Steps count from the start of the run, so give a larger number."
            )
        refitted = _refitted(settings, saved)
        settings |= {key: value for key, value in refitted.items() if asked.get(key) is None}
    config = validate(settings, "the settings")
    return plan_for_this_machine(config, run.corpus, pretrained.kept_by(run)).config


def _refitted(settings: Settings, saved: Manifest) -> Settings:
    """What `auto` chose for the old number of steps may not suit the new. None chooses afresh."""
    steps = settings["train.steps"]
    short_steps = settings["train.short_window_steps"]
    if not saved.finished:
        return {"train.short_window_steps": short_steps * steps // saved.schedule_end}
    share = settings["train.warmup_steps"] / (saved.step - saved.schedule_start)
    warmup = max(1, int(min(share, 0.1) * (steps - saved.step)))
    return dict.fromkeys(CHOSEN_AFRESH_TO_EXTEND) | {"train.warmup_steps": warmup}


def _news(taken: Settings, before: Settings) -> Settings:
    """Repeating what `auto` chose, as the run's own config.yaml does, does not ask for it."""
    return {k: v for k, v in taken.items() if v != before[k] or k in changes.MACHINE_KEYS}


def _report(
    run: Run, before: Settings, config: Config, saved: Manifest | None, processes: int
) -> None:
    changes.report_changes(before, settings_of(config))
    changes.report_changes({"processes": run.info.processes}, {"processes": processes})
    if saved and saved.finished:
        log.warning(
            f"The schedule ended at step {saved.step:,}. A new one warms up from there and decays "
            f"until step {config.train.steps:,}. The finished checkpoint is kept."
        )
    elif saved and saved.schedule_end != config.train.steps:
        log.warning(f"The learning rate now decays until step {config.train.steps:,}.")
