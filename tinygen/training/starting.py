"""Makes a new run: prepare the corpus, size the plan, claim a folder."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinygen.config.loading import settings_of
from tinygen.config.schema import Config
from tinygen.corpus.preparation import prepare
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.progress import Progress
from tinygen.model.devices import pick_device, pick_precision
from tinygen.storage import catalogue
from tinygen.storage.run import Run
from tinygen.training import memory
from tinygen.training.plan import Plan, run_name
from tinygen.training.sizing import make_plan
from tinygen.training.timing import steps_until
from tinygen.training.world import World

log = logging.getLogger(__name__)


@contextmanager
def new_run(config: Config, out: Path | None, world: World, progress: Progress) -> Iterator[Run]:
    """The run stays locked until the context ends."""
    started = time.monotonic()
    pick_device(config.train.device)  # fail before the slow part, not after
    if out:
        catalogue.refuse_occupied(out)
    else:
        _mention_unfinished(run_name(config))

    plan = plan_for_this_machine(config, prepare(config, progress))
    if config.train.minutes:
        steps = steps_until(started + 60 * config.train.minutes, plan, world)
        timed = config.train.model_copy(update={"steps": steps})
        plan = plan_for_this_machine(config.model_copy(update={"train": timed}), plan.corpus)
    resolved = plan.config
    with catalogue.claim(run_name(config), out) as run:
        run.take_tokens(plan.corpus)
        run.record(resolved, settings_of(config, written_only=True), world.size)
        yield run


def plan_for_this_machine(config: Config, corpus: Corpus) -> Plan:
    device = pick_device(config.train.device)
    plan = make_plan(config, corpus, device, pick_precision(config.train.precision, device))
    memory.refuse_if_too_big(plan)
    return plan


def _mention_unfinished(name: str) -> None:
    for run in catalogue.list_runs(name)[:1]:
        if not run.finished:
            log.warning(
                f"{run.path} is unfinished, at step {run.step:,}. This starts a new run; "
                "to continue that one, add --resume."
            )
