"""From what `data.source` names to a list of files, in a stable order."""

import codecs
import glob
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tinygen import files, formatting
from tinygen.config.load import is_local
from tinygen.config.schema import AUTO, DataConfig, Format
from tinygen.data.download import Progress, builtin_file, download, public_url
from tinygen.data.kinds import MUSIC, TEXT, Kind
from tinygen.data.readers import READERS, SourceFile, format_of, source_file
from tinygen.errors import TinygenError, UsageError

log = logging.getLogger(__name__)

PAPERWORK = re.compile("(?i)readme|licen[cs]e|copying|notice")
HEAD_BYTES = 8192
SAVE_AS_TEXT = "Save it as plain text (.txt)"
UNPACK = "Unpack it and give the folder"
SIGNATURES = (
    (rb"%PDF-\d", "a PDF", "Extract its text first, with pdftotext for example"),
    (rb"(?s)PK\x03\x04.*word/", "a Word document", SAVE_AS_TEXT),
    (rb"(?s)PK\x03\x04.*xl/", "an Excel workbook", "Save it as CSV"),
    (rb"(?s)PK\x03\x04.*epub\+zip", "an EPUB book", "Convert it to text, with pandoc for example"),
    (rb"(?s)PK\x03\x04.*opendocument", "an OpenDocument file", "Save it as plain text or CSV"),
    (rb"PK\x03\x04", "a zip archive", UNPACK),
    (rb"\xd0\xcf\x11\xe0", "a Word or Excel file", "Save it as plain text or CSV"),
    (rb"\{\\rtf1", "a rich text (RTF) document", SAVE_AS_TEXT),
    (rb"(?s).{257}ustar[ \x00]", "a tar archive", UNPACK),
    (rb"\x1f\x8b", "compressed with gzip", "End its name in .gz"),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed file", "Unpack it, or use gzip"),
    (rb"MThd\x00", "a MIDI file", "End its name in .mid, and leave data.format on auto"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "a picture", "Give a text file"),
)
CONFIG_PATTERN = rb"(?ms)^(\xef\xbb\xbf)?data:.*\bsource:"
TOKENIZER_PATTERN = rb'(?s)\A\{\s*"version".*"added_tokens"'
REPORT_PATTERN = rb'<meta name="generator" content="tinygen '
OUR_FILES = {
    ".yaml": CONFIG_PATTERN,
    ".yml": CONFIG_PATTERN,
    ".json": TOKENIZER_PATTERN,
    ".html": REPORT_PATTERN,
}
NOT_IN_TEXT = "[\x00-\x07\x0e-\x1a]"
MAX_STRAY_SHARE = 0.03  # exports leave the odd NUL; even compressed data is 8% of these
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class Sources:
    train: list[SourceFile]
    val: list[SourceFile]
    skipped: list[Path]

    @property
    def kind(self) -> Kind:
        return self.train[0].kind

    def digest(self) -> str:
        """Of the files' bytes and order, whatever they are called."""
        sides = [
            [(f.format, files.sha256(f.path)) for f in side] for side in (self.train, self.val)
        ]
        return hashlib.sha256(repr(sides).encode()).hexdigest()

    def report_skipped(self) -> None:
        if self.skipped:
            names = formatting.listing([formatting.path(path) for path in self.skipped])
            entries = formatting.count(len(self.skipped), "item")
            log.warning(f"Skipped {entries} (hidden, not text, or not corpus): {names}")
            if self.kind is not MUSIC and any(format_of(path) == "midi" for path in self.skipped):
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
    if data.transpose and sources.kind is not MUSIC:
        raise UsageError("data.transpose is for MIDI, and this corpus is text. Remove it.")
    return sources


def corpus_name(source: str) -> str:
    """A run's default name: the file's or folder's own, without extensions or wildcards."""
    if is_local(source):
        path = _split_glob(Path(source))[0] if _is_glob(source) else Path(source)
    else:
        path = Path(public_url(source).partition(":")[2])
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
            if files.is_run(mistaken[0]):
                run = formatting.argument(mistaken[0])
                raise TinygenError(f"That is a run. To go on with it: tinygen resume {run}")
            skipped = formatting.listing([formatting.path(path) for path in self.skipped])
            kind = "MIDI" if self.data.format == "midi" else "text"
            raise TinygenError(
                f"No {kind} files in {mistaken[0]}{f' (skipped: {skipped})' if skipped else ''}. "
                f"Point {key} at plain text, CSV, JSON Lines or MIDI."
            )
        self.skipped |= dict.fromkeys(barren)
        return [source_file(path, self.data) for path in dict.fromkeys(paths)]

    def _format_of(self, path: Path) -> Format:
        return format_of(path) if self.data.format == AUTO else self.data.format

    def _expand(self, source: str, key: str, sha256: str | None) -> list[Path]:
        if _is_collection(source):
            return self._of_the_chosen_format(list(self._collect(Path(source))))
        if source.startswith("builtin:"):
            path = builtin_file(source)
        elif not is_local(source):
            check = partial(self._check, name=public_url(source), sha256=sha256)
            return [download(source, self.progress, check, str(self.data.format) == "html")]
        elif not (path := Path(source)).exists():
            raise UsageError(self._missing(path, key))
        self._check(path, source, sha256)
        return [path]

    def _check(self, path: Path, name: str, sha256: str | None) -> None:
        if not path.is_file():  # a pipe can be read only once, and opening one may wait for ever
            raise TinygenError(f"{name} is not a regular file. Save the text to one.")
        if sha256 and (actual := files.sha256(path)) != sha256:
            raise TinygenError(
                f"{name} has SHA-256 {actual}, but data.sha256 is {sha256}. "
                "If the file was meant to change, update data.sha256.",
                key="data.sha256",
            )
        is_binary = READERS[self._format_of(path)].is_binary
        if not is_binary and (reason := _why_not_text(path, self.data.encoding)):
            raise TinygenError(f"{name} {reason}.")

    def _missing(self, path: Path, key: str) -> str:
        advice = (
            "A name with spaces needs quotes. Paths in a config are relative to the config file; "
            "on the command line, to the working folder."
        )
        if meant := formatting.lookalike(path, self._is_wanted):
            advice = f"Did you mean {formatting.argument(meant)}?"
        return f"There is no file or folder {formatting.path(path)} ({key}). {advice}"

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
            if all(map(is_wanted, folders)) and not _is_tinygen_folder(root):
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
            return not (_is_tinygen_folder(entry) or _holds_dependencies(entry))
        if READERS[format_of(entry)].is_binary:
            return entry.is_file()
        is_text = _why_not_text(entry, self.data.encoding) is None
        return is_text and not _is_tinygen_file(entry)

    def _of_the_chosen_format(self, paths: list[Path]) -> list[Path]:
        """`format: csv` on a folder means its tables, and not the README beside them."""
        chosen = self.data.format
        if chosen == AUTO:
            chosen = "midi" if _is_mostly_midi(paths) else "text"
        kept = [path for path in paths if format_of(path) == chosen]
        if chosen != "midi" and not (kept and READERS[chosen].suffixes):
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
    first = {file.kind.name: file for file in reversed(found)}
    if len(first) > 1 and (music := first.pop(MUSIC.name, None)):
        raise UsageError(
            f"The corpus mixes MIDI ({music.path}) with text ({first.popitem()[1].path}). "
            "Give one kind, with a glob such as 'FOLDER/*.mid'."
        )
    if len(first) > 1:
        text, table = first.pop(TEXT.name), first.popitem()[1]
        raise UsageError(
            f"The corpus mixes running text ({text.path}) with records ({table.path}). For the "
            f"records, set data.format: {table.format}. For the text, give a glob such as "
            "'FOLDER/*.txt', or set data.format: text to read every file as it stands.",
            key="data.format",
        )


def _why_not_text(path: Path, encoding: str) -> str | None:
    """What the file is and what to do about it, or None for text."""
    if not path.is_file():
        return "is not a regular file. Save the text to one"
    with files.open_bytes(path) as file:
        head = file.read(HEAD_BYTES)
    for signature, what, advice in SIGNATURES:
        if re.match(signature, head):
            return f"is {what}, not plain text. {advice}"
    text = head.decode(encoding, errors="replace")
    is_binary = len(re.findall(NOT_IN_TEXT, text)) > MAX_STRAY_SHARE * len(text) + 1
    # Marked UTF-16 is text, and must fail loudly in the reader, not be skipped in a folder.
    if is_binary and not (head.startswith(UTF16_MARKS) and encoding == "utf-8-sig"):
        return "is binary, not text. If it is UTF-16 text, set data.encoding to utf-16 or utf-16-le"
    return None


def _is_tinygen_folder(folder: Path) -> bool:
    """A run or a checkpoint."""
    return (folder / "tokens" / "corpus.json").exists() or files.is_checkpoint(folder)


def _holds_dependencies(folder: Path) -> bool:
    return folder.name == "node_modules" or (folder / "pyvenv.cfg").exists()


def _is_tinygen_file(path: Path) -> bool:
    """A config, a saved tokenizer or a report."""
    if not (pattern := OUR_FILES.get(path.suffix.lower())):
        return False
    with path.open("rb") as file:
        return bool(re.search(pattern, file.read(HEAD_BYTES)))


def is_report(path: Path) -> bool:
    return path.suffix.lower() == ".html" and path.is_file() and _is_tinygen_file(path)
