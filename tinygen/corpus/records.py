"""Reads a file as records: lines, a table's column, a field of JSON Lines, or a piece of music."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tinygen.config.schema import DataConfig
from tinygen.corpus import fields
from tinygen.corpus.events import to_events
from tinygen.corpus.sources import TextFile
from tinygen.corpus.tables import read_column
from tinygen.corpus.text_files import read_lines
from tinygen.errors import TinygenError

HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_records(file: TextFile, data: DataConfig, note: Callable[[str], None]) -> Iterator[str]:
    """One text a row. Blank ones are included, so that the caller can count them."""
    if file.format == "csv":
        return read_column(file.path, data.encoding, data.field, note)
    if file.format == "jsonl":
        return _read_json_lines(file.path, data)
    if file.format == "midi":
        from tinygen.corpus.midi import read_piece

        return iter([to_events(read_piece(file.path).notes)])
    return read_lines(file.path, data.encoding)


def _read_json_lines(path: Path, data: DataConfig) -> Iterator[str]:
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
    if so_far is not None and not fields.matching(names, so_far):
        raise TinygenError(f"{where}: this row has no {so_far!r}. Add it, or remove the row.")
    return names[fields.choose(names, so_far or field, where)]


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
