"""Columns that line up in a terminal, whatever the script."""

from collections.abc import Sequence

from rich.cells import cell_len


def table(rows: Sequence[Sequence[str]], align: str = "", gap: int = 2) -> str:
    """`align` has a > for each column that is set to the right. Short rows are left short."""
    count = max(map(len, rows))
    widths = [max(cell_len(row[at]) for row in rows if at < len(row)) for at in range(count)]
    lines = []
    for row in rows:
        spaces = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False))
        cells = zip(row, spaces, align.ljust(count), strict=False)
        padded = (room + cell if side == ">" else cell + room for cell, room, side in cells)
        lines.append((" " * gap).join(padded).rstrip() + "\n")
    return "".join(lines)
