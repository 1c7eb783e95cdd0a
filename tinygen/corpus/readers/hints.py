"""Notices for running text that looks as if it were meant as records."""

import re

from tinygen.corpus.readers.tables import is_table


def format_hint(start: str) -> str | None:
    """`start` is the beginning of a file."""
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
