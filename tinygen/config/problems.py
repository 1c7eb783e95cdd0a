"""Turns pydantic's findings into lines that say what to change."""

import difflib
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tinygen import phrases
from tinygen.config.schema import AUTO, SECTIONS, Config

MOST_SHOWN = 30
# What other trainers call the same thing.
SYNONYMS = {
    "n_head": "heads",
    "n_layer": "layers",
    "n_embd": "width",
    "d_model": "width",
    "hidden_size": "width",
    "block_size": "seq_len",
    "context": "seq_len",
    "sequence_length": "seq_len",
    "learning_rate": "lr",
    "max_iters": "steps",
    "epochs": "minutes",
    "corpus": "source",
    "column": "field",
}


def describe(error: ValidationError, schema: type[BaseModel]) -> list[tuple[str, str]]:
    """A (dotted key, problem) pair for each mistake."""
    known = dict(_keys(schema))
    problems: dict[str, str] = {}
    for detail in error.errors()[:MOST_SHOWN]:
        key = ".".join(part for part in detail["loc"] if isinstance(part, str))
        problems.setdefault(key, _problem(key, detail, known))
    return list(problems.items())


def key_called(name: str) -> str | None:
    """The key that a flag such as `--learning-rate` or `--train.steps` is meant for."""
    name = name.replace("-", "_").rpartition(".")[2]
    keys = (key for key, _ in _keys(Config) if key not in SECTIONS)
    return next((key for key in keys if key.rpartition(".")[2] == SYNONYMS.get(name, name)), None)


def _keys(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Each dotted key, and whether it takes `auto`."""
    for name, field in schema.model_fields.items():
        yield prefix + name, AUTO in field.metadata
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{name}.")


def _problem(key: str, detail: ErrorDetails, known: dict[str, bool]) -> str:
    given = phrases.excerpt(detail["input"])
    match detail["type"]:
        case "extra_forbidden":
            return f"unknown key; {_suggestion(key, list(known))}"
        case "missing" | "too_short":
            return "is missing; name a file, a folder or a URL"
        case "model_type":
            return f"should hold indented keys ({_children(key, list(known))}), not {given}"
        case "tuple_type":
            return f"should be text or a list of texts, not {given}"
        case "string_unicode":
            return f"{given} is not valid Unicode; if it is a file's name, rename the file"
        case "value_error":
            return str(detail["ctx"]["error"])
    expected = detail["msg"].removeprefix("Input ").partition(", unable")[0].partition(", got")[0]
    takes_auto = known.get(key) and "than" not in detail["type"]
    return f"{expected}{', or auto' if takes_auto else ''}, not {given}"


def _suggestion(key: str, known: list[str]) -> str:
    section, _, name = key.rpartition(".")
    name = SYNONYMS.get(name, name.lower())[:80]
    by_name = {known_key.rpartition(".")[2]: known_key for known_key in known}
    if close := difflib.get_close_matches(name, by_name, n=1):
        return f"did you mean {by_name[close[0]]}?"
    return f"the keys here are {_children(section, known)}"


def _children(section: str, known: list[str]) -> str:
    parts = (key.rpartition(".") for key in known)
    return ", ".join(name for parent, _, name in parts if parent == section)
