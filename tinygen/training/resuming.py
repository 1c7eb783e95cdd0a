"""Reopens a run, so that its latest checkpoint, metrics and config agree on where it stands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tinygen import files, phrases
from tinygen.config.loading import Settings
from tinygen.config.schema import Config
from tinygen.errors import TinygenError, UsageError
from tinygen.storage import catalogue
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.run import Run, step_of
from tinygen.training import changes
from tinygen.training.plan import run_name
from tinygen.training.starting import plan_for_this_machine

log = logging.getLogger(__name__)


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
    changed = changes.changed_settings(run, written)
    if isinstance(target, Checkpoint) and target.path.name != run.checkpoint_path(run.step).name:
        with _branched(run, target, changed, processes) as branch:
            yield branch
        return

    with run.lock():
        config = _replan(run, changed)
        run.set_aside_damage()
        _check_steps(config, run.checkpoints()[:1], is_new="train.steps" in changed)
        changes.report_changes(run, config, processes)
        changes.report_corpus_drift(run, config)
        run.record(config, run.info.asked | changed, processes)
        run.metrics.replace_with(run.metrics, last_step=run.step)
        run.prune()
        yield run


@contextmanager
def _branched(run: Run, start: Checkpoint, changed: Settings, processes: int) -> Iterator[Run]:
    """Going on from an older checkpoint would overwrite what came after, so make a new run."""
    if (damage := start.find_damage(with_state=True)) or not start.manifest:
        raise TinygenError(f"{start.path} is damaged: {damage}. Name its run to use another.")
    step = start.manifest.step
    # By default, finish the schedule that the checkpoint was on.
    steps = {} if start.manifest.finished else {"train.steps": start.manifest.schedule_end}
    config = _replan(run, steps | changed)
    _check_steps(config, [start], is_new=True)
    earlier = [c for c in run.ranked() if step_of(c.path) < step and not c.find_damage(True)]

    with catalogue.claim(run_name(config), out=None, parent=run.path.parent) as branch:
        log.warning(
            f"Step {step:,} is not the latest of {phrases.path(run.path)}, "
            f"so this branches into {phrases.path(branch.path)}."
        )
        changes.report_changes(run, config, processes)
        branch.create(config, run.info.asked | changed, processes, run.corpus)
        branch.metrics.replace_with(run.metrics, last_step=step)
        for path, at in [(start.path, step), *((c.path, step_of(c.path)) for c in earlier[:1])]:
            files.link_folder(path, branch.checkpoint_path(at))
        yield branch


def _replan(run: Run, changed: Settings) -> Config:
    return plan_for_this_machine(changes.resumed_config(run, changed), run.corpus).config


def _check_steps(config: Config, latest: list[Checkpoint], is_new: bool) -> None:
    saved, steps = latest[0].manifest if latest else None, config.train.steps or 0
    if saved is None or (steps == saved.schedule_end and not (is_new and saved.finished)):
        return
    if steps <= saved.step:
        raise UsageError(
            f"train.steps is {steps:,}, but the run is already at step {saved.step:,}. "
            "Steps count from the start of the run, so give a larger number."
        )
    if saved.finished:
        log.warning(
            f"The schedule ended at step {saved.step:,}. A new one warms up from there and decays "
            f"until step {steps:,}. The finished checkpoint is kept."
        )
    else:
        log.warning(
            f"The learning rate now decays until step {steps:,}, not {saved.schedule_end:,}."
        )
