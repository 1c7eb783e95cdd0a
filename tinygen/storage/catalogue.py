"""The runs under `checkpoints/`: which one a command means, and where a new one goes."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tinygen import files, phrases
from tinygen.errors import TinygenError, UsageError
from tinygen.storage.checkpoint import MANIFEST_FILE, Checkpoint
from tinygen.storage.run import CONFIG_FILE, LOCK_FILE, TOKENS_FOLDER, Run, RunInUseError

log = logging.getLogger(__name__)

RUNS_FOLDER = Path("checkpoints")


def list_runs(name: str | None = None, strict: bool = False) -> list[Run]:
    """The most recently trained first. Unless `strict`, one that cannot be read is passed over."""
    dated = []
    for run in (Run(path) for path in RUNS_FOLDER.glob("*")):
        could_match = name is None or re.fullmatch(rf"{re.escape(name)}(-\d+)?", run.path.name)
        if not (could_match and run.exists()):
            continue
        try:
            started = run.info.last_started
            run.ranked()  # raises if a checkpoint has a newer format
            if name in (None, run.config.name):  # "notes-2024" need not be a run of "notes"
                dated.append((started, run))
        except TinygenError as error:
            if strict:
                raise
            log.warning(f"Passing over {run.path}: {error}")
    return [run for _, run in sorted(dated, key=lambda pair: pair[0], reverse=True)]


def locate(given: Path | None) -> Run | Checkpoint:
    """A path, a run's bare name, or by default the newest run."""
    if given is None:
        if not (runs := list_runs()):
            raise TinygenError(
                f"There are no runs in {RUNS_FOLDER}/. Start one with `tinygen train FILE`, "
                "or give the path of a run."
            )
        log.info(f"Using {runs[0].path}, the newest run.")
        return runs[0]
    for path in (given, RUNS_FOLDER / given):
        if Run(path).exists():
            return Run(path)
        if (path / MANIFEST_FILE).exists() or (path.is_dir() and Run(path.parent).exists()):
            return Checkpoint(path)
    raise UsageError(
        f"{given} is neither a run nor a checkpoint. `tinygen runs` lists the runs. "
        "Text goes after a flag: --prompt to continue it, or --data to score it."
    )


def sound_checkpoints(model: Run | Checkpoint) -> Iterator[Checkpoint]:
    """Those fit to load, best first. A trainer may be adding and pruning them meanwhile."""
    if isinstance(model, Checkpoint):
        model.require_sound(with_state=False)
        yield model
        return
    tried: set[Checkpoint] = set()
    while untried := [checkpoint for checkpoint in model.ranked() if checkpoint not in tried]:
        # With its manifest gone, a checkpoint might have been the best: say so as well.
        checkpoint = next((c for c in untried if c.manifest is None), untried[0])
        tried.add(checkpoint)
        if not (damage := checkpoint.find_damage(with_state=False)):
            yield checkpoint
        elif checkpoint.path.exists():
            log.warning(f"{checkpoint.path} is damaged: {damage}. Taking another checkpoint.")


def run_of(model: Run | Checkpoint) -> Run | None:
    run = model if isinstance(model, Run) else Run(model.path.resolve().parent)
    return run if run.exists() else None


def refuse_occupied(out: Path) -> None:
    if not _is_vacant(out):
        advice = "Add --resume to continue it, or name" if Run(out).exists() else "Name"
        raise UsageError(f"{phrases.path(out)} is already in use. {advice} another --out.")


@contextmanager
def claim(name: str, out: Path | None, parent: Path = RUNS_FOLDER) -> Iterator[Run]:
    """A vacant, locked folder: `out`, or the first free one of name, name-2, name-3 and so on."""
    numbered = (parent / (f"{name}-{n}" if n > 1 else name) for n in count(1))
    for path in [out] if out else numbered:
        if not _is_vacant(path):
            continue
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(Run(path).lock())
            except RunInUseError:
                continue
            if _is_vacant(path):  # another process may have come and gone before we had the lock
                yield Run(path)
                return
    raise UsageError(f"{out} is already in use. Name another --out.")


def _is_vacant(path: Path) -> bool:
    """Absent, empty, or holding only the beginnings of a run that was killed as it was made."""
    if not path.is_dir():
        return not path.exists()
    names = {entry.name for entry in path.iterdir() if not entry.match(files.STAGING_PATTERN)}
    return not names or (LOCK_FILE in names and names <= {LOCK_FILE, TOKENS_FOLDER, CONFIG_FILE})
