"""What training tells whoever is watching. Notices go through `logging`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tinygen.corpus.progress import Progress, silent
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run

if TYPE_CHECKING:
    from tinygen.planning.plan import Plan


@dataclass(frozen=True)
class Watcher:
    progress: Progress = silent
    planned: Callable[["Plan", Run, int], None] = lambda plan, run, processes: None
    stepped: Callable[[Row], None] = lambda row: None
