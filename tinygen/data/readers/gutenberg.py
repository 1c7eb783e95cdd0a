"""Project Gutenberg's books, without the header and licence that every one of them has."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tinygen.config.schema import DataConfig
from tinygen.data.readers.text import Notes, in_blocks, read_text

HEADER_CHARS = 40_000  # the longest headers, with their small print, have about half of this
# Each begins a line. Until about 2003, the header ended with "small print" and had no START line.
MARKER = re.compile(
    r"""\n[ \t]*(?=[*e\[])(?:
      (?P<start> \*+\ ?START\ OF\ (?:TH(?:E|IS)\ )?(?:COPYRIGHTED\ )?PROJECT\ GUTENBERG
                 (?: .*\*[ \t]*$ | .*(?:\n.+){1,2}?\*[ \t]*$ | .* ) )
    | (?P<end> (?:\*+\ ?)?END\ OF\ (?:TH(?:E|IS)\ )?(?:COPYRIGHTED\ )?PROJECT\ GUTENBERG.* )
    | (?P<print_start> \*+\ ?START\W{1,3}THE\ SMALL\ PRINT.* )
    | (?P<print_end> \*+\ ?END\W{1,3}THE\ SMALL\ PRINT.* | \*SMALL\ PRINT!.*\*END\*.*
                     | \["Small\ Print"\ V.* )
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
TITLE = re.compile(r"(?i)\W*(the )?project gutenberg(['’]s| e-?book| e-?text)\b")
CREDIT = re.compile(
    r"(?is)\s*(produced by|credits:|(this )?e-?(text|book) (was |has been )?(prepared|produced)"
    r"|this file was produced|transcribed (from|by)|(scanned|prepared)( and \w+)? by)"
    r"|.*(project\s+gutenberg|distributed\s+proofread|pgdp\.net|gutenberg\.(org|net))"
)
PARAGRAPH = re.compile(r"(?:[ \t]*\n)*((?:[ \t]*\S.*\n){1,12})(?=[ \t]*\n)")


def has_header(start: str) -> bool:
    markers = MARKER.finditer("\n" + start)
    return bool(TITLE.match(start)) or any(marker.lastgroup != "end" for marker in markers)


def read_book(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    return without_licence(read_text(path, data, notes), notes)


def without_licence(parts: Iterable[str], notes: Notes) -> Iterator[str]:
    """Of one book, or several that were joined. Text with no markers passes unchanged."""
    last, gap = None, ""  # the marker that was passed last, and what comes before more text
    for block in _whole_paragraphs(parts):
        at = 0
        for marker in [*MARKER.finditer("\n" + block), None]:
            text = block[at : max(at, marker.start())] if marker else block[at:]
            following = marker and marker.lastgroup
            is_header = following not in (None, "end") and last != "start"
            if last not in ("end", "print_start") and not (is_header and len(text) < HEADER_CHARS):
                text = _without_credits(text) if at else text
                if marker and text:
                    text = text.rstrip() + "\n"
                if text.strip() or not (marker or at):
                    yield gap + text
                    gap = "\n" if marker else ""
            if marker:
                if last is None:
                    notes.left_out["Project Gutenberg's header and licence"] += 1
                last, at = following, marker.end()


def _whole_paragraphs(parts: Iterable[str]) -> Iterator[str]:
    """Blocks that do not end within a marker."""
    rest = ""
    for block in in_blocks(parts):
        if rest:
            cut = rest.rfind("\n\n") + 1 or rest.rfind("\n") + 1 or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
        rest += block
    if rest:
        yield rest


def _without_credits(text: str) -> str:
    """The volunteers' credits follow the START line."""
    at = 0
    while (paragraph := PARAGRAPH.match(text, at, HEADER_CHARS)) and CREDIT.match(paragraph[1]):
        at = paragraph.end()
    return re.sub(r"\A\s*\n", "", text[at:], count=1)
