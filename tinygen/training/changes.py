"""Which settings may change when a run resumes, and what to tell the user of those that do."""

import logging
from pathlib import Path
from typing import Any

from tinygen.config.loading import PATH_KEYS, Settings, is_local, settings_of, validate
from tinygen.config.schema import Config
from tinygen.corpus.progress import silent
from tinygen.corpus.sources import find_sources
from tinygen.errors import TinygenError, UsageError
from tinygen.storage.run import Run

log = logging.getLogger(__name__)

# Left on auto, these are chosen again at each start, so that a run can move between machines.
MACHINE_KEYS = ("train.device", "train.precision", "train.compile")
FREE_KEYS = (
    *MACHINE_KEYS,
    *("train.steps", "train.micro_batch_size", "train.eval_every", "train.save_every"),
    *("train.lr", "train.muon_lr", "train.warmup_steps", "train.weight_decay", "model.dropout"),
)


def changed_settings(run: Run, written: Settings) -> Settings:
    """Those of the user's keys that differ from the run's. Raises if any may not."""
    stored, asked = settings_of(run.config), run.info.asked
    changes = {
        key: value
        for key, value in written.items()
        if value not in (stored[key], asked.get(key, stored[key]))
        and not (key in PATH_KEYS and _has_only_moved(run, key, stored[key], value))
        # `auto` agrees with whatever it once came to.
        and (value is not None or key in (*MACHINE_KEYS, *PATH_KEYS))
    }
    changes |= {k: v for k, v in written.items() if k in MACHINE_KEYS and v != asked.get(k)}
    if refused := [key for key in changes if key not in FREE_KEYS]:
        lines = "".join(
            f"\n  {key}: the run has {_shown(stored[key])}, and you gave {_shown(changes[key])}"
            for key in refused
        )
        hint = " To train for longer, set train.steps." if "train.minutes" in refused else ""
        raise UsageError(
            f"These cannot change when {run.path} resumes:{lines}\n"
            f"Restore them, or start a new run without --resume.{hint}"
        )
    return changes


def resumed_config(run: Run, changes: Settings) -> Config:
    as_asked = {key: run.info.asked.get(key) for key in MACHINE_KEYS}
    return validate(settings_of(run.config) | as_asked | changes, "the settings")


def report_changes(run: Run, config: Config, processes: int) -> None:
    old = settings_of(run.config) | {"processes": run.info.processes}
    for key, value in (settings_of(config) | {"processes": processes}).items():
        if value != old[key]:
            log.warning(f"Changed {key} from {_shown(old[key])} to {_shown(value)}.")


def report_corpus_drift(run: Run, config: Config) -> None:
    if not all(map(is_local, config.data.source + config.data.val_source)):
        return  # looking would mean downloading
    digest = _digest(config)
    if digest != run.corpus.summary.source_digest:
        log.warning(
            f"The corpus {'has changed' if digest else 'is gone'} since this run began. "
            "It goes on with its own tokens; a new run would read the files afresh."
        )


def _has_only_moved(run: Run, key: str, old: Any, new: Any) -> bool:
    """A project copied to another folder or machine names the same files by other paths."""
    olds, news = ([paths] if isinstance(paths, str) else paths or [] for paths in (old, new))
    if [_file_name(path) for path in olds] != [_file_name(path) for path in news]:
        return False
    if not all(map(is_local, olds + news)):
        return False
    if key == "tokenizer.path":
        return not (Path(old).exists() and Path(new).exists()) or _same_bytes(old, new)
    if _digest(run.config) is None:
        return True
    moved = validate(settings_of(run.config) | {key: new}, "the settings")
    return _digest(moved) == run.corpus.summary.source_digest


def _same_bytes(first: str, second: str) -> bool:
    return Path(first).read_bytes() == Path(second).read_bytes()


def _digest(config: Config) -> str | None:
    """Of the corpus's files as they are now, or None if they cannot be found."""
    unchecked = config.data.model_copy(update={"sha256": None})
    try:
        return find_sources(unchecked, silent, ignore=config.tokenizer.path).digest()
    except (TinygenError, OSError):
        return None


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]  # it may have been written on Windows


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return (
        "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
