"""One function for each verb. Each checks its settings before it imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinygen import files
from tinygen.config import loading
from tinygen.config.loading import ConfigLike, Location
from tinygen.config.schema import Device, ExportFormat, FloatType
from tinygen.corpus import file_types, preparation
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.progress import Progress, silent
from tinygen.errors import UsageError
from tinygen.planning import pretrained
from tinygen.storage import catalogue, destination
from tinygen.storage.run import Run
from tinygen.training.watcher import Watcher

if TYPE_CHECKING:
    from tinygen.analysis.attention import Attention
    from tinygen.analysis.compression import Evaluation
    from tinygen.analysis.copying import TrainingText
    from tinygen.analysis.inspection import Inspection
    from tinygen.inference.checks import Finding
    from tinygen.inference.text_model import TextModel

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
    watching = watcher or Watcher()
    folder = None if out is None else Path(out)

    from tinygen.launching.launch import launch
    from tinygen.launching.resuming import reopened_or_new_run
    from tinygen.launching.starting import new_run

    open_run = reopened_or_new_run if resume else new_run
    return launch(
        lambda world: open_run(checked, folder, world, watching.progress), stop_at, watching
    )


def resume(
    run: Location | None = None,
    overrides: Overrides = None,
    *,
    stop_at: int | None = None,
    watcher: Watcher | None = None,
) -> Run:
    """Continue a run, by default the newest. From an older checkpoint, branch into a new run."""
    target = catalogue.locate(run)
    if isinstance(target, catalogue.Foreign):
        raise UsageError(
            f"{target.name} is not a run. To train it further: "
            f"tinygen train FILE --set model.pretrained={target.name}"
        )
    written = loading.checked_overrides(overrides or {})

    from tinygen.launching.launch import launch
    from tinygen.launching.resuming import reopened_run

    return launch(
        lambda world: reopened_run(target, written, world.size), stop_at, watcher or Watcher()
    )


def tokenize(
    config: ConfigLike, overrides: Overrides = None, progress: Progress = silent
) -> Corpus:
    checked = loading.load_config(config, overrides)
    return pretrained.corpus_for(checked, pretrained.named_by(checked), progress)


def load(model: Location | None = None, device: Device | None = None) -> "TextModel":
    """A run's best checkpoint, one checkpoint, a Hugging Face folder or "hf:OWNER/NAME". By
    default, the newest run."""
    return _load(catalogue.locate(model), device)


def load_with_text(
    model: Location | None, device: Device | None
) -> tuple["TextModel", "TrainingText | None"]:
    """With what it was trained on, if it is in a run that still has that."""
    target = catalogue.locate(model)
    corpus = catalogue.corpus_of(target)

    from tinygen.analysis.copying import TrainingText

    return _load(target, device), TrainingText(corpus) if corpus else None


def evaluate(
    model: Location | None = None,
    data: Sequence[Location] = (),
    overrides: Overrides = None,
    device: Device | None = None,
) -> "Evaluation":
    """Score `data`, or by default the run's own held-out text."""
    target = catalogue.locate(model)
    run = catalogue.run_of(target)
    if data:
        inherited = {"data.field": run.config.data.field} if run else {}
        reading = loading.load_config({"data.source": list(data), **inherited}, overrides).data
        text_model = _load(target, device)
        tokens = preparation.read_for_scoring(reading, text_model.tokenizer)
        corpus = catalogue.corpus_of(target)
    elif overrides:
        raise UsageError("--set says how to read --data, so give that too.")
    elif run and (corpus := run.sound_corpus()).val:
        text_model, tokens = _load(target, device), corpus.val
    else:
        name = "The run" if model is None else Path(model)
        raise UsageError(f"{name} has no held-out text of its own. Give some with --data.")

    from tinygen.analysis.compression import beside_bzip2

    return beside_bzip2(text_model, tokens, corpus)


def check(model: Location | None = None, device: Device | None = None) -> list["Finding"]:
    """In fp32, and in the precision that it was trained in if this device has that."""
    target = catalogue.locate(model)
    run, corpus = catalogue.run_of(target), catalogue.corpus_of(target)

    from tinygen.inference import checks
    from tinygen.model.devices import pick_device, precisions_to_check

    precisions = precisions_to_check(
        run.config.train.precision if run else None, pick_device(device)
    )
    return checks.check(_load(target, device).decoder, corpus.val if corpus else None, precisions)


def attention(model: Location | None, prompt: str, device: Device | None = None) -> "Attention":
    target = catalogue.locate(model)
    run = catalogue.run_of(target)
    trained_with = run.best_scores.settings if run and run.best_scores else {}

    from tinygen.analysis.attention import attention_to_prompt

    seen = attention_to_prompt(_load(target, device), prompt)
    return replace(seen, first_head_is_wired=bool(trained_with.get("model.copy_heads")))


def report(runs: Sequence[Location], out: Path, device: Device | None = None) -> list["Inspection"]:
    """Write one page on these runs, by default the newest. Only a report is ever replaced."""
    if out.suffix.lower() != ".html":  # by which it is known again, and kept out of a corpus
        raise UsageError(f"--out {out} should end in .html.")
    if not file_types.is_report(out):
        files.refuse_existing(out)
    models = [catalogue.locate(name) for name in runs] or [catalogue.locate(None)]
    found = [catalogue.run_of(model) for model in models]
    if None in found:
        raise UsageError(
            f"{runs[found.index(None)]} is not a run, and a report is on a run's history. "
            "`tinygen check`, `eval` and `attention` take any model."
        )

    from tinygen.analysis.inspection import inspect
    from tinygen.analysis.report import report_page
    from tinygen.model.devices import pick_device

    inspections = [inspect(run, pick_device(device)) for run in found if run]
    files.write_text(out, report_page(inspections))
    return inspections


def export(
    model: Location | None = None,
    *,
    out: Location,
    format: ExportFormat | None = None,
    dtype: FloatType = "f32",
    force: bool = False,
) -> Path:
    """Write a Hugging Face folder with a model card, or a GGUF file."""
    format = destination.format_for(Path(out), format, dtype)
    destination.refuse_to_overwrite(Path(out), is_folder=format == "hf", force=force)
    target, path = catalogue.locate(model), Path(out).absolute()

    from tinygen.storage.export import export_gguf, export_hugging_face

    if format == "gguf":
        catalogue.read_best(target, lambda source: export_gguf(source, path, dtype))
    else:
        hub_name = catalogue.hub_name_of(target)
        catalogue.read_best(target, lambda source: export_hugging_face(source, path, hub_name))
    return path


def _load(target: catalogue.Model, device: Device | None) -> "TextModel":
    from tinygen.inference.text_model import TextModel

    return TextModel.load(target, device)
