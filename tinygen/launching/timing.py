"""Turns minutes into steps, by timing a model that is then thrown away."""

import math
import statistics
import time
from collections import defaultdict
from dataclasses import replace

from tinygen.planning import memory
from tinygen.planning.plan import SIDE_JOB_SHARE, WHOLE_ROWS_EVERY, Plan
from tinygen.training.state import TrainState
from tinygen.training.world import World

TIMING_SHARE = 0.04  # of the minutes asked for
MAX_TIMING_SECONDS = 15


def steps_until(deadline: float, plan: Plan, world: World) -> int:
    patience = min(TIMING_SHARE * (deadline - time.monotonic()), MAX_TIMING_SECONDS)
    with memory.explaining_exhaustion(plan):
        seconds = _seconds_by_windows(plan, world, patience)
    # Short windows make a step cheaper, so weigh each kind as the run will mix them. A long run is
    # sampled, at a stride that falls on each kind in turn.
    steps = range(0, plan.recipe.steps, WHOLE_ROWS_EVERY * (plan.recipe.steps // 1000) + 1)
    step_seconds = statistics.fmean(seconds[plan.windows_per_row(step)] for step in steps)
    return max(1, round((deadline - time.monotonic()) / (1 + SIDE_JOB_SHARE) / step_seconds))


def _seconds_by_windows(plan: Plan, world: World, patience: float) -> dict[int, float]:
    share = math.ceil(plan.recipe.batch_size / world.size)
    harmless = replace(plan.recipe, batch_size=share, lr=1e-6, muon_lr=1e-6, steps=10**9)
    state = TrainState(replace(plan, recipe=harmless), World(local_rank=world.local_rank))
    times: dict[int, list[float]] = defaultdict(list)
    spent = 0.0
    while spent < patience or min(map(len, times.values()), default=0) < 2:
        state.step %= WHOLE_ROWS_EVERY
        windows, started = plan.windows_per_row(state.step), time.perf_counter()
        state.update().item()
        times[windows].append(time.perf_counter() - started)
        # The first step of each kind pays for allocation and compiling, and does not count.
        spent += times[windows][-1] if len(times[windows]) > 1 else 0
    return {windows: statistics.fmean(each[1:]) for windows, each in times.items()}
