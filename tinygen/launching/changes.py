"""Which settings may change when a run resumes, and what to tell the user of those that do."""

import logging
from pathlib import Path
from typing import Any

from tinygen import phrases
from tinygen.config.loading import PATH_KEYS, Settings, is_local, settings_of, validate
from tinygen.config.schema import Config
from tinygen.corpus.progress import silent
from tinygen.corpus.sources import find_sources
from tinygen.errors import TinygenError, UsageError
from tinygen.storage.run import Run

log = logging.getLogger(__name__)

# Left on auto, these are chosen again at each start, so that a run can move between machines.
MACHINE_KEYS = ("train.device", "train.precision", "train.compile")
RECIPE_KEYS = (
    *("train.steps", "train.micro_batch_size", "train.eval_every", "train.save_every"),
    *("train.lr", "train.muon_lr", "train.warmup_steps", "train.weight_decay", "model.dropout"),
    *("train.short_window_steps", "train.bpe_dropout"),
)


def accepted(run: Run, written: Settings) -> Settings:
    """Those of the user's keys that the run should take on. Raises for any that it cannot."""
    stored = settings_of(run.config)
    # Minutes became steps at the start. It is the minutes that the user would write again.
    stored["train.minutes"] = run.info.asked.get("train.minutes")
    taken, refused = {}, []
    for key, value in written.items():
        if key in MACHINE_KEYS:
            taken[key] = value
        elif value is None and key not in PATH_KEYS:
            continue  # `auto` agrees with whatever it once came to
        elif key in RECIPE_KEYS or (key in PATH_KEYS and _has_only_moved(run, key, value)):
            taken[key] = value
        elif value != stored[key]:
            had, given = phrases.setting(stored[key]), phrases.setting(value)
            refused.append(f"{key}: the run has {had}, and you gave {given}")
    if refused:
        raise UsageError(
            "\n  ".join([f"These cannot change when {run.path} resumes:", *refused])
            + "\nRestore them, or start a new run. To train for longer, set train.steps."
        )
    return taken


def edits_to_config_file(run: Run) -> Settings:
    """What the user has changed in the run's own config.yaml counts as written, too."""
    stored, in_file = settings_of(run.config), settings_of(run.read_config_file())
    return {k: v for k, v in in_file.items() if v != stored[k] and k not in MACHINE_KEYS}


def report_changes(before: Settings, after: Settings) -> None:
    for key, value in after.items():
        if value != before[key]:
            log.warning(
                f"Changed {key} from {phrases.setting(before[key])} to {phrases.setting(value)}."
            )


def report_corpus_drift(run: Run, config: Config) -> None:
    if not _is_on_disk(config):
        return
    digest = _digest(config)
    if digest != run.corpus.summary.source_digest:
        log.warning(
            f"The corpus {'has changed' if digest else 'is gone'} since this run began. "
            "It goes on with its own tokens; a new run would read the files afresh."
        )


def _has_only_moved(run: Run, key: str, new: Any) -> bool:
    """A project copied to another folder or machine names the same files by other paths."""
    stored = settings_of(run.config)
    olds, news = (
        [paths] if isinstance(paths, str) else paths or [] for paths in (stored[key], new)
    )
    if olds == news or [*map(_file_name, olds)] != [*map(_file_name, news)]:
        return False
    if key == "model.pretrained":  # the run has its own copy
        return all(map(is_local, olds + news)) and not Path(olds[0]).exists()
    if key == "tokenizer.path":
        return len({path.read_bytes() for path in map(Path, olds + news) if path.is_file()}) < 2
    moved = validate(stored | {key: new}, "the settings")
    if not (_is_on_disk(run.config) and _is_on_disk(moved)):
        return False
    return _digest(run.config) is None or _digest(moved) == run.corpus.summary.source_digest


def _is_on_disk(config: Config) -> bool:
    """If not, looking at the corpus could mean downloading it."""
    return all(map(is_local, config.data.source + config.data.val_source))


def _digest(config: Config) -> str | None:
    """Of the corpus's files as they are now, or None if they cannot be found."""
    try:
        return find_sources(config.data.model_copy(update={"sha256": None}), silent).digest()
    except (TinygenError, OSError):
        return None


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]  # it may have been written on Windows
