"""What a file is: which format of corpus, or which of the things that people keep beside one."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from tinygen.config.schema import Format
from tinygen.errors import TinygenError

HEAD_BYTES = 8192
MIDI_SUFFIXES = (".mid", ".midi", ".kar")
FORMAT_BY_SUFFIX: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    **dict.fromkeys(MIDI_SUFFIXES, "midi"),
}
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


def format_of(path: Path) -> Format:
    return FORMAT_BY_SUFFIX.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TinygenError(f"{path} is a damaged gzip file ({error}). Get a fresh copy.") from None


def why_not_text(path: Path, encoding: str) -> str | None:
    """What the file is and what to do about it, or None for text."""
    if not path.is_file():
        return "is not a regular file. Save the text to one"
    with open_bytes(path) as file:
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


def is_tinygen_folder(folder: Path) -> bool:
    """A run or a checkpoint."""
    return (folder / "tokens" / "corpus.json").exists() or (folder / "tinygen.json").exists()


def holds_dependencies(folder: Path) -> bool:
    return folder.name == "node_modules" or (folder / "pyvenv.cfg").exists()


def is_tinygen_file(path: Path) -> bool:
    """A config, a saved tokenizer or a report."""
    if not (pattern := OUR_FILES.get(path.suffix.lower())):
        return False
    with path.open("rb") as file:
        return bool(re.search(pattern, file.read(HEAD_BYTES)))


def is_report(path: Path) -> bool:
    return path.suffix.lower() == ".html" and path.is_file() and is_tinygen_file(path)
