"""Columns that line up in a terminal, whatever the script."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

UNLIMITED = 1_000_000


def table(
    rows: Sequence[Sequence[str]], align: str = "", gap: int = 2, width: int | None = None
) -> str:
    """`align` has a > for each column that is set to the right. Cells wrap to fit `width`."""
    sides = align.ljust(len(rows[0]))
    columns = (Column(justify="right" if s == ">" else "left", overflow="fold") for s in sides)
    grid = Table.grid(*columns, padding=(0, gap, 0, 0))
    for row in rows:
        grid.add_row(*map(Text, row))  # as Text, a cell is never read as markup
    page = io.StringIO()
    Console(file=page, width=width or UNLIMITED, color_system=None).print(grid)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())
