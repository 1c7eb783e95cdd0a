"""Where an export may go. Not even --force replaces part of a run, or the model being exported."""

from pathlib import Path

from tinygen import files, phrases
from tinygen.config.schema import ExportFormat, FloatType
from tinygen.errors import UsageError
from tinygen.storage import model_folder
from tinygen.storage.checkpoint import MANIFEST_FILE
from tinygen.storage.run import Run, is_step_folder

FORMAT_BY_SUFFIX: dict[str, ExportFormat] = {"": "hf", ".gguf": "gguf"}


def format_for(out: Path, asked: ExportFormat | None, dtype: FloatType) -> ExportFormat:
    chosen = asked or FORMAT_BY_SUFFIX.get(out.suffix.lower())
    if chosen is None:
        raise UsageError(f"The name {out} does not tell the format. Add --format hf or gguf.")
    if (chosen, dtype) not in (("hf", "f32"), ("gguf", "f32"), ("gguf", "f16")):
        raise UsageError(
            f"Export writes hf in f32, or gguf in f32 or f16; not {chosen} in {dtype}."
        )
    return chosen


def refuse_to_overwrite(out: Path, is_folder: bool, force: bool) -> None:
    place, exists = out.resolve(), out.exists() or out.is_symlink()
    for path in (place, *place.parents):
        is_ours = Run(path).exists() or (path / MANIFEST_FILE).exists()
        if is_step_folder(path) or (exists and is_ours):
            raise UsageError(f"{out} belongs to a run or a checkpoint. Name an --out outside it.")
    if not exists:
        return
    if out.is_dir() != is_folder:
        kind = "a folder" if is_folder else "a file"
        raise UsageError(f"{out} already exists, and this format is {kind}. Name another --out.")
    if (out / model_folder.INDEX_FILE).exists():
        raise UsageError(f"{out} holds a model in shards, which would stay. Name another --out.")
    if not (force or is_folder or _is_gguf(out)):  # never suggest --force on another kind of file
        files.refuse_existing(out)
    if not force and not (is_folder and next(out.iterdir(), None) is None):
        replaced = [name for name in model_folder.EXPORTED_FILES if (out / name).exists()]
        effect = f"replace its {phrases.listing(replaced, 6)}" if replaced else "write into it"
        raise UsageError(
            f"{out} already exists. Name another --out, or add --force to "
            f"{effect if is_folder else 'replace it'}."
        )


def refuse_source(out: Path, source: Path) -> None:
    is_part = out.suffix in (".safetensors", ".json") and out.resolve().parent == source.resolve()
    if out.exists() and (out.samefile(source) or is_part):
        raise UsageError(f"{out} is the model being exported, or part of it. Name another --out.")


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
