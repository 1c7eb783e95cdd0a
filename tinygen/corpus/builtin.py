"""A corpus that needs no download: the language reference behind Python's own `help()`."""

import platform
import re
from pathlib import Path

from tinygen import files
from tinygen.errors import UsageError

PYTHON_REFERENCE = "builtin:python-reference"


def builtin_file(source: str, folder: Path) -> Path:
    if source != PYTHON_REFERENCE:
        raise UsageError(f"There is no corpus {source}. The built-in one is {PYTHON_REFERENCE}.")
    path = folder / f"python-reference-{platform.python_version()}.txt"
    if not path.exists():
        files.write_text(path, python_reference())
    return path


def python_reference() -> str:
    """Topics quote each other at length. A repeat on both sides of the split would flatter us."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name].strip("\n")):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(paragraphs.values()) + "\n"
