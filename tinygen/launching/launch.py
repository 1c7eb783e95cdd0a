"""Takes a run from opened to trained, on every process of the world."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import torch

from tinygen import phrases
from tinygen.errors import TinygenError
from tinygen.model.devices import cpu_has_bf16
from tinygen.planning import memory, pretrained
from tinygen.planning.plan import Plan
from tinygen.planning.planner import plan_for_this_machine
from tinygen.storage.run import Run
from tinygen.training.guards import DivergedError
from tinygen.training.loop import train_until
from tinygen.training.state import TrainState
from tinygen.training.watcher import Watcher
from tinygen.training.world import World

log = logging.getLogger(__name__)


def launch(
    open_run: Callable[[World], AbstractContextManager[Run]], stop_at: int | None, watcher: Watcher
) -> Run:
    """The leader opens the run and holds its lock. Then all read the same folder."""
    world = World.from_environment()
    # Dropout reseeds torch's generator. A Python caller gets the CPU's back as it was.
    with world.joined(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        path = world.from_leader(lambda: str(stack.enter_context(open_run(world)).path.absolute()))
        run = Run(Path(path))
        if not run.exists():
            raise TinygenError(f"This node cannot see {path}. Put --out on a shared file system.")

        plan = plan_for_this_machine(run.config, run.corpus, pretrained.kept_by(run))
        last_step = min(plan.recipe.steps, stop_at or plan.recipe.steps)
        if run.step < last_step:
            _train(plan, run, last_step, world, watcher)
        elif world.is_leader:
            log.warning(_nothing_to_do(run))
    return run


def _train(plan: Plan, run: Run, last_step: int, world: World, watcher: Watcher) -> None:
    if world.is_leader:
        watcher.planned(plan, run, world.size)
        if (plan.recipe.device, plan.recipe.precision) == ("cpu", "bf16") and not cpu_has_bf16():
            log.warning("This CPU only emulates bf16. Set train.precision=auto to go much faster.")
    with memory.explaining_exhaustion(plan):
        state = TrainState(plan, world, next(iter(run.checkpoints()), None))
        try:
            train_until(last_step, state, run, watcher)
        except DivergedError as error:
            if world.is_leader:
                run.record_divergence(state.step)
            raise TinygenError(_divergence_advice(error, state, run)) from None


def _nothing_to_do(run: Run) -> str:
    if not run.finished:
        return f"The run is already at step {run.step:,}, so --stop-at leaves nothing to do."
    return (
        f"The run has finished its {run.step:,} steps. To train on: "
        f"tinygen resume {phrases.argument(run.path)} --set train.steps={2 * run.step}"
    )


def _divergence_advice(error: DivergedError, state: TrainState, run: Run) -> str:
    recipe = state.plan.recipe
    rates = f"train.lr (now {recipe.lr:g})"
    if recipe.optimizer == "muon":
        rates += f" or train.muon_lr (now {recipe.muon_lr:g})"
    kept = f"The last good checkpoint, step {run.step:,}, stands." if run.latest else ""
    if run.best and run.best != run.latest:
        kept += f" So does the best, {phrases.path(run.best)}, which can be resumed too."
    return (
        f"Training had diverged by step {state.step:,}: {error}. Those weights were not saved. "
        f"{kept}\nThe learning rate is the usual cause. Lower {rates}, then train again or use: "
        f"tinygen resume {phrases.argument(run.path)} --set KEY=VALUE"
    )
