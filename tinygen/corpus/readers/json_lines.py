"""One field of a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from tinygen.corpus.readers import fields
from tinygen.corpus.readers.text_files import read_lines
from tinygen.errors import TinygenError

HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_field(path: Path, encoding: str, field: str) -> Iterator[str]:
    # Numbers stay as they were written, as they do in a table.
    decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
    key = None
    for number, line in enumerate(read_lines(path, encoding), 1):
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
                key = _choose_key(list(value), key, field, where)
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
