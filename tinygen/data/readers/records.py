"""Records from tables and JSON Lines: one field of each row."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from tinygen import formatting
from tinygen.config.schema import DEFAULT_FIELD, DataConfig
from tinygen.data.readers.text import MAX_RECORD_CHARS, Notes, read_lines
from tinygen.errors import TinygenError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a spreadsheet leaves commas unquoted in a lone column, if its own is ;
HEADER_LINES = 20  # how far down the header may be
HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Header:
    line: int  # counted from 0
    delimiter: str
    names: list[str]


def read_table(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    """One column of a CSV or TSV file, as spreadsheets and scripts really write them."""
    encoding, field, note = data.encoding, data.field, notes.messages.append
    csv.field_size_limit(max(MAX_RECORD_CHARS, csv.field_size_limit()))
    lines = (line + "\n" for line in read_lines(path, encoding))
    top = list(islice(lines, HEADER_LINES))
    header = _find_header(top, field, path)
    if header is None:
        return
    column = _choose(header.names, field, f"{path}, line {header.line + 1}")
    if titles := [line.strip() for line in top[: header.line] if _has_text(line)]:
        note(f"Skipped the rows above the header: {formatting.excerpt(titles)}")
    if not _matching(header.names, field):
        note(
            f"Reading the only column, headed {formatting.excerpt(header.names[0])}. "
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
        raise csv.Error(f"{formatting.count(len(row), 'field')} where the header has {columns}")
    return row[column]


def _find_header(top: list[str], field: str, path: Path) -> Header | None:
    """The first row that names the field, with only titles above; failing that, the first row."""
    filled = [number for number, line in enumerate(top) if _has_text(line)]
    if not filled:
        return None
    first = _as_header(top, filled[0], field)
    if _matching(first.names, field):
        return first
    for above, number in pairwise(filled):
        row = _as_header(top, number, field)
        if len(row.names) > 1 and _matching(row.names, field):
            if all(_filled_cells(line, row.delimiter) <= 1 for line in top[: above + 1]):
                return row
        elif len(first.names) == 1 and _matching(row.names, field):
            raise _stray_rows(path, top[filled[0]], number)
    if len(first.names) == 1 and is_table([top[number] for number in filled[1:]]):
        raise _stray_rows(path, top[filled[0]], filled[1])
    return first


def _as_header(top: list[str], number: int, field: str) -> Header:
    """Split by the delimiter that reveals the field, or else gives the most columns."""
    readings = [Header(number, d, _cells(top[number], d)) for d in NO_DELIMITER + DELIMITERS]
    return max(readings, key=lambda h: (bool(_matching(h.names, field)), len(h.names)))


def is_table(lines: list[str]) -> bool:
    counts = ([len(row) for row in csv.reader(lines, delimiter=d)] for d in DELIMITERS)
    return any(len(each) > 1 and min(each) == max(each) > 1 for each in counts)


def _stray_rows(path: Path, title: str, header_line: int) -> TinygenError:
    return TinygenError(
        f"{path}: line {header_line + 1} looks like the header, with "
        f"{formatting.excerpt(title.strip())} above it. Remove the rows above the header, or set "
        "data.field to one of its columns. For a plain list, set data.format: lines.",
        key="data.field",
    )


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter), [])
    return [cell.replace('"', "") if cell.startswith(' "') else cell for cell in cells]


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _cells(line, delimiter))


def _has_text(line: str) -> bool:
    return any(not (char.isspace() or char in DELIMITERS + '"') for char in line)


def read_json_lines(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    # Numbers stay as they were written, as they do in a table.
    decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
    key = None
    for number, line in enumerate(read_lines(path, data.encoding), 1):
        where = f"{path}, line {number}"
        try:
            value = decode(line) if line.strip() else None
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply").removesuffix(" at")
            raise TinygenError(
                f"{where}: not valid JSON ({reason}). "
                'Each line must be one whole object, such as {"text": "..."}.'
            ) from None
        if isinstance(value, dict):
            if value and key not in value:
                key = _choose_key(list(value), key, data.field, where)
            value = value.get(key)
        yield _as_text(value, where)


def _choose_key(names: list[str], so_far: str | None, field: str, where: str) -> str:
    # Once a row has settled the key, another row's lone key cannot stand in for it.
    if so_far is not None and not _matching(names, so_far):
        raise TinygenError(f"{where}: this row has no {so_far!r}. Add it, or remove the row.")
    return names[_choose(names, so_far or field, where)]


def _as_text(value: object, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TinygenError(
            f"{where}: found a {type(value).__name__} where text should be. Each line must be "
            "an object with a string under data.field; flatten lists and nested objects first."
        )
    if HALF_CHARACTER.search(value):
        raise TinygenError(f"{where}: a \\ud800-\\udfff escape is half of a character. Remove it.")
    return value.replace("\r\n", "\n").replace("\r", "\n")  # as in every other format


def _matching(names: Sequence[str], field: str) -> list[int]:
    """An exact match, or else those that differ only in case and surrounding spaces."""
    exact = [index for index, name in enumerate(names) if name == field]
    wanted = field.strip().casefold()
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == wanted]


def _choose(names: Sequence[str], field: str, where: str) -> int:
    matches = _matching(names, field)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise TinygenError(
            f"{where}: {len(matches)} fields are called {field!r}. Rename all but one."
        )
    if len(names) == 1 and field == DEFAULT_FIELD:
        return 0
    found = formatting.listing([formatting.excerpt(name, 30) for name in names], most=30)
    raise TinygenError(
        f"{where}: there is no field {field!r}; found {found or 'none'}. "
        "Set data.field to the one that holds the text.",
        key="data.field",
    )


def format_hint(start: str) -> str | None:
    """A notice for running text whose start looks as if it were meant as records."""
    lines = start.splitlines()
    if re.match(r'\s*\[\s*\{\s*"', start):
        looks = "a JSON array"
        advice = "its items, save one a line (jq -c '.[]' does), and add --set data.format=jsonl"
    elif re.match(r'\s*\{\s*"', start):
        looks, advice = "JSON", "one object a line as records, add --set data.format=jsonl"
    elif len(lines) >= 10 and is_table(lines[:10]):
        looks, advice = "a table", "one column's cells as records, add --set data.format=csv"
    elif len(lines) >= 20 and sum(map(_is_list_item, lines)) > 0.95 * len(lines):
        looks, advice = "a list", "each line as a record, add --set data.format=lines"
    else:
        return None
    return f"This looks like {looks}, but is read as running text. To learn {advice}."


def _is_list_item(line: str) -> bool:
    """Short, and neither indented nor punctuated as verse and code are."""
    return 0 < len(line) <= 50 and not line[0].isspace() and line[-1] not in ",;:"
