"""Bytes to text, for every reader."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from tinygen.corpus.file_types import open_bytes
from tinygen.errors import TinygenError

BLOCK_CHARS = 1 << 18
MAX_RECORD_CHARS = 32_000_000


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            where = ""
            if isinstance(error, UnicodeDecodeError):
                where = f" at byte {raw.tell() - len(error.object) + error.start:,}"
            raise TinygenError(
                f"{path} is not valid {encoding.removesuffix('-sig')}{where}. Save it as UTF-8, "
                "or if all the files share one encoding, name it in data.encoding (from Windows, "
                "usually cp1252 or utf-16)."
            ) from None


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while block := file.read(BLOCK_CHARS):
            yield block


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
                    "set data.format: text."
                )
            number += len(lines)
            yield lines
