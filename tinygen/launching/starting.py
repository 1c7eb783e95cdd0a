"""Makes a new run: prepare the corpus, size the plan, claim a folder."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinygen import files
from tinygen.config.loading import settings_of
from tinygen.config.schema import Config
from tinygen.corpus.progress import Progress
from tinygen.launching.step_zero import StepZero
from tinygen.launching.timing import steps_until
from tinygen.model.devices import pick_device
from tinygen.planning import pretrained
from tinygen.planning.plan import run_name
from tinygen.planning.planner import plan_for_this_machine
from tinygen.storage import catalogue, claiming
from tinygen.storage.run import Run
from tinygen.training.world import World

log = logging.getLogger(__name__)


@contextmanager
def new_run(config: Config, out: Path | None, world: World, progress: Progress) -> Iterator[Run]:
    """The run stays locked until the context ends."""
    started = time.monotonic()
    pick_device(config.train.device)  # fail before the slow part, not after
    if out:
        claiming.refuse_occupied(out)
    else:
        _mention_unfinished(run_name(config))

    base = pretrained.named_by(config)
    plan = plan_for_this_machine(config, pretrained.corpus_for(config, base, progress), base)
    step_zero = StepZero(plan, base) if base else None
    if config.train.minutes:
        # The last validation may be long, and will take what the first one did.
        deadline = started + 60 * config.train.minutes - (step_zero.seconds if step_zero else 0)
        timed = config.train.model_copy(update={"steps": steps_until(deadline, plan, world)})
        plan = plan_for_this_machine(config.model_copy(update={"train": timed}), plan.corpus, base)
    resolved = plan.config
    with claiming.claim(run_name(config), out) as run:
        files.link_folder(plan.corpus.folder, run.corpus.folder)
        if step_zero:
            step_zero.save(run, plan)
            del step_zero  # or this frame would hold its weights all through training
        run.record(resolved, settings_of(config, written_only=True), world.size)
        yield run


def _mention_unfinished(name: str) -> None:
    for run in catalogue.list_runs(name)[:1]:
        if not run.finished:
            log.warning(
                f"{run.path} is unfinished, at step {run.step:,}. This starts a new run; "
                "to continue that one, add --resume."
            )
