"""One function for each verb. Each checks its settings before it imports torch."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinygen.config import loading
from tinygen.config.loading import ConfigLike, Location
from tinygen.config.schema import Device
from tinygen.corpus import preparation
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.progress import Progress, silent
from tinygen.errors import TinygenError, UsageError
from tinygen.storage import catalogue
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.run import Run
from tinygen.training.watcher import Watcher

if TYPE_CHECKING:
    from tinygen.inference.scoring import Score
    from tinygen.inference.text_model import TextModel
    from tinygen.training.world import World

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | None  # by dotted key: {"train.steps": 500}


def train(
    config: ConfigLike,
    overrides: Overrides = None,
    *,
    out: Location | None = None,
    resume: bool = False,
    stop_at: int | None = None,
    watcher: Watcher | None = None,
) -> Run:
    """Train on a YAML file, a corpus, or a mapping shaped like the YAML."""
    checked = loading.load_config(config, overrides)
    watching, folder = watcher or Watcher(), _path(out)

    from tinygen.training.launch import launch
    from tinygen.training.plan import run_name
    from tinygen.training.resuming import reopened_run
    from tinygen.training.starting import new_run

    def open_run(world: "World") -> AbstractContextManager[Run]:
        if resume:
            runs = [Run(folder)] if folder else catalogue.list_runs(run_name(checked), strict=True)
            if runs and runs[0].exists():
                written = loading.settings_of(checked, written_only=True)
                return reopened_run(runs[0], written, world.size)
            log.warning(f"There is no run {folder or run_name(checked)} to resume, so one starts.")
        return new_run(checked, folder, world, watching.progress)

    return launch(open_run, stop_at, watching)


def resume(
    run: Location | None = None,
    overrides: Overrides = None,
    *,
    stop_at: int | None = None,
    watcher: Watcher | None = None,
) -> Run:
    """Continue a run, by default the newest. From an older checkpoint, branch into a new run."""
    target = catalogue.locate(_path(run))
    written = loading.checked_overrides(overrides or {})

    from tinygen.training.launch import launch
    from tinygen.training.resuming import reopened_run

    return launch(
        lambda world: reopened_run(target, written, world.size), stop_at, watcher or Watcher()
    )


def tokenize(
    config: ConfigLike, overrides: Overrides = None, progress: Progress = silent
) -> Corpus:
    return preparation.prepare(loading.load_config(config, overrides), progress)


def load(model: Location | None = None, device: Device | None = None) -> "TextModel":
    """A run's best checkpoint, or one checkpoint. By default, the newest run's."""
    return _load(catalogue.locate(_path(model)), device)


def evaluate(
    model: Location | None = None,
    data: Sequence[Location] = (),
    overrides: Overrides = None,
    device: Device | None = None,
) -> "Score":
    """Score `data`, or by default the run's own held-out text."""
    target = catalogue.locate(_path(model))
    run = catalogue.run_of(target)
    if data:
        inherited = {"data.field": run.config.data.field} if run else {}
        reading = loading.load_config({"data.source": list(data), **inherited}, overrides).data
        text_model = _load(target, device)
        return text_model.score_tokens(preparation.read_for_scoring(reading, text_model.tokenizer))
    if overrides:
        raise UsageError("--set says how to read --data, so give that too.")
    if not (held_out := run.sound_corpus().val if run else None):
        raise UsageError(f"{target.path} has no held-out text of its own. Give some with --data.")
    return _load(target, device).score_tokens(held_out)


def _load(target: Run | Checkpoint, device: Device | None) -> "TextModel":
    from tinygen.inference.text_model import TextModel
    from tinygen.model.devices import pick_device
    from tinygen.storage.hugging_face import read_model

    for checkpoint in catalogue.sound_checkpoints(target):
        with suppress(FileNotFoundError):  # pruned just now, by a trainer with a better one
            decoder, tokenizer, rules = read_model(checkpoint.path)
            return TextModel(decoder.to(pick_device(device)).eval(), tokenizer, rules)
    raise TinygenError(
        f"{target.path} has no sound checkpoint yet. Wait if it is training; "
        "otherwise `tinygen resume` goes on with it."
    )


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)
