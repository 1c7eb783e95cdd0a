"""One column of a CSV or TSV file, as spreadsheets and scripts really write them."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from tinygen import phrases
from tinygen.corpus.readers import fields
from tinygen.corpus.readers.text_files import MAX_RECORD_CHARS, read_lines
from tinygen.errors import TinygenError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a spreadsheet leaves commas unquoted in a lone column, if its own is ;
HEADER_LINES = 20  # how far down the header may be


@dataclass(frozen=True)
class Header:
    line: int  # counted from 0
    delimiter: str
    names: list[str]


def read_column(
    path: Path, encoding: str, field: str, note: Callable[[str], None]
) -> Iterator[str]:
    csv.field_size_limit(max(MAX_RECORD_CHARS, csv.field_size_limit()))
    lines = (line + "\n" for line in read_lines(path, encoding))
    top = list(islice(lines, HEADER_LINES))
    header = _find_header(top, field, path)
    if header is None:
        return
    column = fields.choose(header.names, field, f"{path}, line {header.line + 1}")
    if titles := [line.strip() for line in top[: header.line] if _has_text(line)]:
        note(f"Skipped the rows above the header: {phrases.excerpt(titles)}")
    if not fields.matching(header.names, field):
        note(
            f"Reading the only column, headed {phrases.excerpt(header.names[0])}. "
            "If that is a record and not a header, set data.format: lines."
        )

    # "id, text" promises a space after each comma, which is then no part of the text.
    padded = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    body = _Lines(chain(top[header.line + 1 :], lines), number=header.line + 1)
    rows = csv.reader(body, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    while True:
        start = body.number + 1
        try:
            if (row := _next_row(rows, body, header)) is None:
                return
            yield _cell(row, column, len(header.names))
        except csv.Error as error:
            raise TinygenError(
                f"{path}, line {start}: broken row ({error}). A field that holds the delimiter, a "
                'quote or a line break goes in "quotes", with its own quotes doubled.'
            ) from None


@dataclass
class _Lines:
    """Remembers the line that the CSV reader took last."""

    lines: Iterator[str]
    number: int
    text: str = ""

    def __iter__(self) -> Iterator[str]:
        for line in self.lines:
            self.number, self.text = self.number + 1, line
            yield line


def _next_row(rows: Iterator[list[str]], body: _Lines, header: Header) -> list[str] | None:
    start = body.number + 1
    try:
        return next(rows, None)
    except csv.Error as error:
        # Scripts write tab-separated files with no quoting, and a cell may open with dialogue.
        if header.delimiter == "\t" and body.number == start and "expected after" in str(error):
            return body.text.removesuffix("\n").split("\t")
        raise


def _cell(row: list[str], column: int, columns: int) -> str:
    if column < len(row) <= columns:
        return row[column]
    if not "".join(row).strip():
        return ""
    if len(row) <= column or "".join(row[columns:]).strip():
        raise csv.Error(f"{phrases.count(len(row), 'field')} where the header has {columns}")
    return row[column]


def _find_header(top: list[str], field: str, path: Path) -> Header | None:
    """The first row that names the field, with only titles above; failing that, the first row."""
    filled = [number for number, line in enumerate(top) if _has_text(line)]
    if not filled:
        return None
    first = _as_header(top, filled[0], field)
    if fields.matching(first.names, field):
        return first
    for above, number in pairwise(filled):
        row = _as_header(top, number, field)
        if len(row.names) > 1 and fields.matching(row.names, field):
            if all(_filled_cells(line, row.delimiter) <= 1 for line in top[: above + 1]):
                return row
        elif len(first.names) == 1 and fields.matching(row.names, field):
            raise _stray_rows(path, top[filled[0]], number)
    if len(first.names) == 1 and is_table([top[number] for number in filled[1:]]):
        raise _stray_rows(path, top[filled[0]], filled[1])
    return first


def _as_header(top: list[str], number: int, field: str) -> Header:
    """Split by the delimiter that reveals the field, or else gives the most columns."""
    readings = [Header(number, d, _cells(top[number], d)) for d in NO_DELIMITER + DELIMITERS]
    return max(readings, key=lambda h: (bool(fields.matching(h.names, field)), len(h.names)))


def is_table(lines: list[str]) -> bool:
    counts = ([len(row) for row in csv.reader(lines, delimiter=d)] for d in DELIMITERS)
    return any(len(each) > 1 and min(each) == max(each) > 1 for each in counts)


def _stray_rows(path: Path, title: str, header_line: int) -> TinygenError:
    return TinygenError(
        f"{path}: line {header_line + 1} looks like the header, with "
        f"{phrases.excerpt(title.strip())} above it. Remove the rows above the header, or set "
        "data.field to one of its columns. For a plain list, set data.format: lines."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter), [])
    return [cell.replace('"', "") if cell.startswith(' "') else cell for cell in cells]


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _cells(line, delimiter))


def _has_text(line: str) -> bool:
    return any(not (char.isspace() or char in DELIMITERS + '"') for char in line)
