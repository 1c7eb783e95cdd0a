"""JSON and JSON Lines, a row at a time.

Streaming parsers refuse the NaN and the halves of emoji that real files have. So the standard
decoder reads each row, and `Cursor` steps through the lists and objects around the rows.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from tinygen import formatting
from tinygen.config.schema import DEFAULT_FIELD, DataConfig
from tinygen.data.readers.fields import Broken, Rows, lookup, matching, records, too_long
from tinygen.data.readers.text import BLOCK_CHARS, MAX_RECORD_CHARS, Notes, open_text, read_lines
from tinygen.errors import TinygenError

# Numbers stay as they were written, as they do in a table.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
NOT_SPACE = re.compile(r"\S")
LIST_OF_ROWS = re.compile(r"\[\s*[\n{]")
LONGEST_TOKEN = 16  # an error this near to a block's end may be only because the block ends
OUTLINE_DEPTH = 4  # how many objects may enclose the list of rows
OUTLINE_KEYS = 50
LONGEST_TITLE = 200


class Cursor:
    """A place in a JSON file, of which only a block is in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.at, self.lines_before = "", 0, 0

    @property
    def line(self) -> int:
        return self.lines_before + self.text.count("\n", 0, self.at) + 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                if end < len(self.text) - LONGEST_TOKEN or not self._read_more():
                    self.at = end
                    return value
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self.text) - LONGEST_TOKEN or "Unterminated" in error.msg
                if not (is_cut and self._read_more()):
                    self.at = error.pos
                    raise self.invalid(_reason(error)) from None
            except RecursionError as error:
                raise self.invalid(_reason(error)) from None

    def members(self) -> Iterator[str | None]:
        """Stops before each value of a list or object, which the caller reads. Yields its key."""
        closer = "]" if self._take("[{") == "[" else "}"
        while self.peek() != closer:
            key = None
            if closer == "}":
                if not isinstance(key := self.value(), str):
                    raise self.invalid("Expecting a key")
                self._take(":")
            yield key
            if self._take("," + closer) == closer:
                return
        self.at += 1

    def outline(self, depth: int = OUTLINE_DEPTH) -> Any:
        """Reads past a value of any size. Each of its lists keeps only its first item."""
        if self.peek() == "[":
            items = (self.value() for _ in self.members())
            return [item for number, item in enumerate(items) if number == 0]
        if self.peek() == "{" and depth:
            pairs = ((key, self.outline(depth - 1)) for key in self.members())
            return dict(pair for number, pair in enumerate(pairs) if number < OUTLINE_KEYS)
        return self.value()

    def invalid(self, reason: str) -> TinygenError:
        return TinygenError(
            f"{self.path}, line {self.line:,}: not valid JSON ({reason}). Correct it there, or to "
            "learn the file as it stands, set data.format: text.",
            key="data.format",
        )

    def _take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self.invalid(f"Expecting {' or '.join(map(repr, expected))}")
        self.at += 1
        return found

    def _read_more(self) -> bool:
        unread = len(self.text) - self.at
        if unread > MAX_RECORD_CHARS:
            raise too_long(f"{self.path}, line {self.line:,}")
        if block := self.file.read(max(BLOCK_CHARS, unread)):  # doubling keeps long rows linear
            self.lines_before = self.line - 1
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)


@contextmanager
def open_json(path: Path, encoding: str) -> Iterator[Cursor]:
    with open_text(path, encoding) as file:
        yield Cursor(file, path)


def _reason(error: Exception) -> str:
    return getattr(error, "msg", "nested too deeply").removesuffix(" at")


def read_json(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    """Either name is often given to the other's files, so this reads JSON Lines too."""
    keys: list[str] | None = []
    fields: Sequence[str] = data.fields
    with open_json(path, data.encoding) as cursor:
        if cursor.peek() and not LIST_OF_ROWS.match(cursor.text, cursor.at):
            start, outline, end = cursor.line, cursor.outline(), cursor.line
            if cursor.peek() and start == end < cursor.line:
                yield from records(_line_rows(path, data.encoding), fields, path, notes)
                return
            if isinstance(outline, dict):  # with more after it, as jq writes, each is a row
                keys, fields = (None, fields) if cursor.peek() else _find_rows(outline, data, path)
    if keys and not data.fields[0].startswith(keys[0]):
        notes.messages.append(f"Reading the rows under {formatting.excerpt('.'.join(keys))}.")
    with open_json(path, data.encoding) as cursor:
        rows = chain.from_iterable(_rows_at(cursor, keys) for _ in iter(cursor.peek, ""))
        yield from records(enumerate(rows, 1), fields, path, notes, unit="row")


def read_json_lines(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    with open_text(path, data.encoding) as file:
        start = file.read(100).lstrip()
    if LIST_OF_ROWS.match(start) or start.startswith("{\n"):
        return read_json(path, data, notes)
    return records(_line_rows(path, data.encoding), data.fields, path, notes)


def _line_rows(path: Path, encoding: str) -> Rows:
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            row = DECODER.decode(line) if line and not line.isspace() else None
        except (json.JSONDecodeError, RecursionError) as error:
            row = Broken(
                f"not valid JSON ({_reason(error)}). "
                'Each line must be one whole object, such as {"text": "..."}.'
            )
        yield number, row


def _rows_at(cursor: Cursor, keys: list[str] | None) -> Iterator[Any]:
    """The members of what the keys lead to. With None, the value is itself a row."""
    if keys is None or cursor.peek() not in "[{":
        yield cursor.value()
        return
    for key in cursor.members():
        if not keys:
            yield cursor.value()
        elif key == keys[0]:
            yield from _rows_at(cursor, keys[1:])
        else:
            cursor.outline()


def _find_rows(
    outline: dict[str, Any], data: DataConfig, path: Path
) -> tuple[list[str] | None, Sequence[str]]:
    """The keys that lead to the rows in a file of one object, and the fields within a row."""
    fields, lists = data.fields, dict(_lists(outline))
    for keys, first in lists.items():  # `data.field` may itself say which list
        name = ".".join(keys)
        if all(field.startswith(f"{name}.") for field in fields):
            return [*keys], [field.removeprefix(f"{name}.") for field in fields]
        if len(fields) == 1 and matching([name], fields[0]) and not isinstance(first, dict):
            return [*keys], [DEFAULT_FIELD]

    candidates = [keys for keys, first in lists.items() if lookup(first, fields[0])]
    own = [value for field in fields for value in lookup(outline, field)]
    if own and not isinstance(own[0], dict):
        return None, fields
    if own and len(fields) == 1 and own[0].keys() >= {"0"}:  # pandas writes column by column
        return matching(list(outline), fields[0]), [DEFAULT_FIELD]
    members = list(outline.values())
    if sum(bool(lookup(m, fields[0])) for m in members if isinstance(m, dict)) > len(members) / 2:
        return [], fields  # rows by their ids
    candidates = candidates or [k for k, first in lists.items() if isinstance(first, dict)]
    candidates = candidates or [*lists]
    if len(candidates) > 1:
        names = [".".join(keys) for keys in candidates]
        example = f"{names[0]}.{fields[0]}" if isinstance(lists[candidates[0]], dict) else names[0]
        raise TinygenError(
            f"{path} has several lists: {formatting.listing([*map(repr, names)], most=10)}. Set "
            f"data.field to a path through one of them, such as {example!r}.",
            key="data.field",
        )
    if not candidates:
        return None, fields
    # Short words beside a long text are its tags, and not the rows.
    first, texts = lists[candidates[0]], [member for member in members if isinstance(member, str)]
    are_tags = isinstance(first, str) and any(len(text) > LONGEST_TITLE for text in texts)
    return None if are_tags else [*candidates[0]], fields


def _lists(outline: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each list that has items, by its keys, with its first item."""
    if isinstance(outline, list) and outline:
        yield keys, outline[0]
    elif isinstance(outline, dict) and len(keys) < OUTLINE_DEPTH:
        for key, value in outline.items():
            yield from _lists(value, (*keys, key))
