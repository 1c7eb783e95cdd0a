"""Plain text files, and bytes to text for every other reader."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TextIO

from tinygen import files
from tinygen.config.schema import DataConfig
from tinygen.errors import TinygenError

BLOCK_CHARS = 1 << 18
MAX_RECORD_CHARS = 32_000_000


@dataclass
class Notes:
    """What readers have to tell the user of the files."""

    messages: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # by what it is, such as "empty row"


def read_text(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    with open_text(path, data.encoding) as file:
        while block := file.read(BLOCK_CHARS):
            yield block


def read_line_records(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    return read_lines(path, data.encoding)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with files.open_bytes(path) as raw, io.TextIOWrapper(raw, encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            where = ""
            if isinstance(error, UnicodeDecodeError):
                where = f" at byte {raw.tell() - len(error.object) + error.start:,}"
            raise TinygenError(
                f"{path} is not valid {encoding.removesuffix('-sig')}{where}. Save it as UTF-8, "
                "or if all the files share one encoding, name it in data.encoding (from Windows, "
                "usually cp1252 or utf-16).",
                key="data.encoding",
            ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines without their ends. One past the limit is refused before the rest of it is read."""
    return chain.from_iterable(_lines_by_block(path, encoding))


def _lines_by_block(path: Path, encoding: str) -> Iterator[list[str]]:
    """Splitting a block costs a fifth of what reading its lines one by one does."""
    number = 1
    with open_text(path, encoding) as file:
        while block := file.read(BLOCK_CHARS):
            lines = (block + file.readline(MAX_RECORD_CHARS + 1)).removesuffix("\n").split("\n")
            if len(longest := max(lines, key=len)) > MAX_RECORD_CHARS:
                raise TinygenError(
                    f"{path}, line {number + lines.index(longest)}: a record may hold "
                    f"{MAX_RECORD_CHARS:,} characters at most. If this is running text, "
                    "set data.format: text.",
                    key="data.format",
                )
            number += len(lines)
            yield lines
