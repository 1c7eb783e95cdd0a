"""Finds `data.field` among a table's columns or an object's keys."""

from collections.abc import Sequence

from tinygen import phrases
from tinygen.config.schema import DEFAULT_FIELD
from tinygen.errors import TinygenError


def matching(names: Sequence[str], field: str) -> list[int]:
    """An exact match, or else those that differ only in case and surrounding spaces."""
    exact = [index for index, name in enumerate(names) if name == field]
    wanted = field.strip().casefold()
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == wanted]


def choose(names: Sequence[str], field: str, where: str) -> int:
    matches = matching(names, field)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise TinygenError(
            f"{where}: {len(matches)} fields are called {field!r}. Rename all but one."
        )
    if len(names) == 1 and field == DEFAULT_FIELD:
        return 0
    found = phrases.listing([phrases.excerpt(name, 30) for name in names], most=30)
    raise TinygenError(
        f"{where}: there is no field {field!r}; found {found or 'none'}. "
        "Set data.field to the one that holds the text."
    )
