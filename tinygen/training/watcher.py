"""What training tells whoever is watching. Notices go through `logging`."""

from collections.abc import Callable
from dataclasses import dataclass

from tinygen.corpus.progress import Progress, silent
from tinygen.planning.plan import Plan
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run


@dataclass(frozen=True)
class Watcher:
    progress: Progress = silent
    planned: Callable[[Plan, Run, int], None] = lambda plan, run, processes: None
    stepped: Callable[[Row], None] = lambda row: None
