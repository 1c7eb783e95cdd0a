"""From what `data.source` names to a list of files, in a stable order."""

import glob
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tinygen import files, phrases
from tinygen.config.loading import is_local
from tinygen.config.schema import DataConfig, Format
from tinygen.corpus import file_types
from tinygen.corpus.builtin import builtin_file
from tinygen.corpus.download import check_sha256, download
from tinygen.corpus.file_types import FORMAT_BY_SUFFIX, format_of
from tinygen.corpus.progress import Progress
from tinygen.errors import TinygenError, UsageError

log = logging.getLogger(__name__)

DOWNLOADS = Path("data")
CACHE = DOWNLOADS / ".cache"
PAPERWORK = re.compile("(?i)readme|licen[cs]e|copying|notice")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    format: Format


@dataclass(frozen=True)
class Sources:
    train: list[SourceFile]
    val: list[SourceFile]
    skipped: list[Path]

    @property
    def records(self) -> bool:
        return self.train[0].format != "text"

    @property
    def music(self) -> bool:
        return self.train[0].format == "midi"

    def digest(self) -> str:
        """Of the files' bytes and order, whatever they are called."""
        sides = [
            [(f.format, files.sha256(f.path)) for f in side] for side in (self.train, self.val)
        ]
        return hashlib.sha256(repr(sides).encode()).hexdigest()

    def report_skipped(self) -> None:
        if self.skipped:
            names = phrases.listing([phrases.path(path) for path in self.skipped])
            entries = phrases.count(len(self.skipped), "item")
            log.warning(f"Skipped {entries} (hidden, not text, or not corpus): {names}")
            if not self.music and any(format_of(path) == "midi" for path in self.skipped):
                log.warning("To train on the MIDI files instead, set data.format to midi.")


def find_sources(data: DataConfig, progress: Progress) -> Sources:
    if data.sha256 and (len(data.source) > 1 or _is_collection(data.source[0])):
        raise UsageError(
            "data.sha256 checks one file or URL, but data.source names more. Remove it."
        )
    finder = _Finder(data, progress)
    train = finder.find(data.source, "data.source", data.sha256)
    val = finder.find(data.val_source, "data.val_source", None)
    _refuse_mixture(train + val)
    sources = Sources(train, val, list(finder.skipped))
    if data.transpose and not sources.music:
        raise UsageError("data.transpose is for MIDI, and this corpus is text. Remove it.")
    return sources


def corpus_name(source: str) -> str:
    """A run's default name: the file's or folder's own, without extensions or wildcards."""
    if is_local(source):
        path = _split_glob(Path(source))[0] if _is_glob(source) else Path(source)
    else:
        path = Path(re.split("[?#]", source.partition(":")[2])[0])
    stem = Path(path.name.removesuffix(".gz")).stem
    return re.sub(r"\W+", "-", stem).strip("-")[:60] or "run"


class _Finder:
    def __init__(self, data: DataConfig, progress: Progress) -> None:
        self.data = data
        self.progress = progress
        self.skipped: dict[Path, None] = {}  # an ordered set

    def find(self, sources: Sequence[str], key: str, sha256: str | None) -> list[SourceFile]:
        paths: list[Path] = []
        barren = []
        for source in sources:
            paths += (found := self._expand(source, key, sha256))
            barren += [] if found else [Path(source)]
        # A shell's * names empty folders too, but a pattern that matches nothing is a mistake.
        if mistaken := [source for source in barren if not (paths and source.is_dir())]:
            skipped = phrases.listing([phrases.path(path) for path in self.skipped])
            kind = "MIDI" if self.data.format == "midi" else "text"
            raise TinygenError(
                f"No {kind} files in {mistaken[0]}{f' (skipped: {skipped})' if skipped else ''}. "
                f"Point {key} at plain text, CSV, JSON Lines or MIDI."
            )
        self.skipped |= dict.fromkeys(barren)
        return [
            SourceFile(path, self.data.format or format_of(path)) for path in dict.fromkeys(paths)
        ]

    def _expand(self, source: str, key: str, sha256: str | None) -> list[Path]:
        if _is_collection(source):
            return self._of_the_chosen_format(list(self._collect(Path(source))))
        path = self._single_file(source, key, sha256)
        is_midi = (self.data.format or format_of(path)) == "midi" and path.is_file()
        if not is_midi and (reason := file_types.why_not_text(path, self.data.encoding)):
            raise TinygenError(f"{path} {reason}.")
        return [path]

    def _single_file(self, source: str, key: str, sha256: str | None) -> Path:
        if source.startswith("builtin:"):
            return builtin_file(source, CACHE)
        if not is_local(source):
            return download(source, DOWNLOADS, sha256, self.progress)
        if not Path(source).exists():
            raise UsageError(self._missing(Path(source), key))
        check_sha256(Path(source), sha256, source)
        return Path(source)

    def _missing(self, path: Path, key: str) -> str:
        advice = (
            "A name with spaces needs quotes. Paths in a config are relative to the config file; "
            "on the command line, to the working folder."
        )
        if meant := phrases.lookalike(path, self._is_wanted):
            advice = f"Did you mean {phrases.argument(meant)}?"
        return f"There is no file or folder {phrases.path(path)} ({key}). {advice}"

    def _collect(self, path: Path) -> Iterator[Path]:
        root, pattern = _split_glob(path)
        seen = {root.resolve()}
        if pattern:  # unlike Path.glob, this leaves hidden files out, as a shell does
            matches = [root / m for m in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
        else:
            matches = list(root.iterdir())
        is_wanted = cache(self._is_wanted)
        for entry in _in_order(matches):
            folders = (folder for folder in entry.parents if root in folder.parents)
            if all(map(is_wanted, folders)) and not file_types.is_tinygen_folder(root):
                yield from self._walk(entry, seen)

    def _walk(self, entry: Path, seen: set[Path]) -> Iterator[Path]:
        if not self._is_wanted(entry):
            self.skipped[entry] = None
        elif not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:  # links may lead in a circle
            seen.add(entry.resolve())
            for child in _in_order([*entry.iterdir()]):
                yield from self._walk(child, seen)

    def _is_wanted(self, entry: Path) -> bool:
        if entry.name.startswith("."):
            return False
        if entry.is_dir():
            return not (file_types.is_tinygen_folder(entry) or file_types.holds_dependencies(entry))
        if format_of(entry) == "midi":
            return entry.is_file()
        is_text = file_types.why_not_text(entry, self.data.encoding) is None
        return is_text and not file_types.is_tinygen_file(entry)

    def _of_the_chosen_format(self, paths: list[Path]) -> list[Path]:
        """`format: csv` on a folder means its tables, and not the README beside them."""
        chosen = self.data.format or ("midi" if _is_mostly_midi(paths) else None)
        kept = [path for path in paths if format_of(path) == chosen]
        if chosen != "midi" and not (kept and chosen in FORMAT_BY_SUFFIX.values()):
            kept = [path for path in paths if format_of(path) != "midi"]
        self.skipped |= dict.fromkeys(_in_order([*{*paths} - {*kept}]))
        return kept


def _is_mostly_midi(paths: list[Path]) -> bool:
    formats = [format_of(path) for path in paths if not PAPERWORK.match(path.name)]
    return formats.count("midi") > len(formats) / 2


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.parts)  # the same on every platform


def _is_glob(source: str) -> bool:
    return bool(re.search(r"[*?[]", _split_glob(Path(source))[1]))


def _is_collection(source: str) -> bool:
    return is_local(source) and (Path(source).is_dir() or _is_glob(source))


def _split_glob(path: Path) -> tuple[Path, str]:
    """The part that exists is literal, even if it has brackets. The rest is the pattern."""
    root = next(folder for folder in (path, *path.parents) if folder.exists())
    return root, "/".join(path.relative_to(root).parts)


def _refuse_mixture(found: list[SourceFile]) -> None:
    examples = {file.format == "midi": file.path for file in reversed(found)}
    if len(examples) > 1:
        raise UsageError(
            f"The corpus mixes MIDI ({examples[True]}) with text ({examples[False]}). "
            "Give one kind, with a glob such as 'FOLDER/*.mid'."
        )
    text = next((file for file in found if file.format == "text"), None)
    table = next((file for file in found if file.format != "text"), None)
    if text and table:
        raise UsageError(
            f"The corpus mixes running text ({text.path}) with records ({table.path}). For the "
            f"records, set data.format: {table.format}. For the text, give a glob such as "
            "'FOLDER/*.txt', or set data.format: text to read every file as it stands."
        )
