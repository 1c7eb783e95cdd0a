"""Where a new run goes. A folder that holds anything else is never taken."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tinygen import files, phrases
from tinygen.errors import UsageError
from tinygen.storage.catalogue import RUNS_FOLDER
from tinygen.storage.run import (
    CONFIG_FILE,
    LOCK_FILE,
    STEP_ZERO_FOLDER,
    TOKENS_FOLDER,
    Run,
    RunInUseError,
)

BEGINNINGS = {LOCK_FILE, TOKENS_FOLDER, STEP_ZERO_FOLDER, CONFIG_FILE}  # made before run.json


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
                for leftover in filter(Path.is_dir, map(path.joinpath, BEGINNINGS)):
                    files.discard(leftover)
                yield Run(path)
                return
    raise UsageError(f"{out} is already in use. Name another --out.")


def _is_vacant(path: Path) -> bool:
    """Absent, empty, or holding only the beginnings of a run that was killed as it was made."""
    if not path.is_dir():
        return not path.exists()
    names = {entry.name for entry in path.iterdir() if not entry.match(files.STAGING_PATTERN)}
    return not names or (LOCK_FILE in names and names <= BEGINNINGS)
