"""Makes a new run: prepare the corpus, size the plan, claim a folder."""

import logging
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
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
from tinygen.training.sizing import VALIDATION_SHARE, make_plan
from tinygen.training.state import TrainState
from tinygen.training.world import World

log = logging.getLogger(__name__)

TIMING_SHARE = 0.03  # of the minutes asked for
MAX_TIMING_SECONDS = 10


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
        plan = _fit_to_the_clock(plan, world, deadline=started + 60 * config.train.minutes)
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


def _fit_to_the_clock(plan: Plan, world: World, deadline: float) -> Plan:
    """Turn minutes into steps, by timing steps of a model that is then thrown away."""
    patience = min(TIMING_SHARE * (deadline - time.monotonic()), MAX_TIMING_SECONDS)
    share = math.ceil(plan.recipe.batch_size / world.size)
    harmless = replace(plan.recipe, batch_size=share, lr=1e-6, muon_lr=1e-6, steps=10**9)
    with memory.explaining_exhaustion(plan):
        state = TrainState(replace(plan, recipe=harmless), World(local_rank=world.local_rank))
        state.update()  # the first step pays for allocation and compiling
        seconds: list[float] = []
        while len(seconds) < 2 or sum(seconds) < patience:
            before = time.perf_counter()
            state.update()
            seconds.append(time.perf_counter() - before)

    remaining = (deadline - time.monotonic()) / (1 + VALIDATION_SHARE)
    steps = max(1, round(remaining / statistics.median(seconds)))
    timed = plan.given.train.model_copy(update={"steps": steps})
    return plan_for_this_machine(plan.given.model_copy(update={"train": timed}), plan.corpus)
