"""The defaults on any corpora, against the yardstick and against bzip2.

    python benchmarks/sizing.py FILE...

The end of each file is held out: a tenth, up to 250,000 characters. A `lines:` prefix reads a file
as records, of which a random tenth is held out.
"""

import bz2
import random
import sys
import tempfile
from pathlib import Path

from processes import print_heading, print_row, tinygen, yardstick

MAX_HELD_OUT_CHARS = 250_000
BZIP2_BLOCK = 899_000


def split(text: str, records: bool) -> tuple[str, str]:
    if not records:
        cut = len(text) - min(len(text) // 10, MAX_HELD_OUT_CHARS)
        return text[:cut], text[cut:]
    lines = [f"{line}\n" for line in dict.fromkeys(text.splitlines())]
    random.Random(0).shuffle(lines)
    return "".join(lines[len(lines) // 10 :]), "".join(lines[: len(lines) // 10])


def primed_bzip2(train: bytes, val: bytes) -> float:
    """Bits per byte that `val` adds, with as much of `train` before it as fits the same block."""
    primer = train[len(val) - BZIP2_BLOCK :]
    return 8 * (len(bz2.compress(primer + val)) - len(bz2.compress(primer))) / len(val)


def report(name: str, scratch: Path) -> None:
    path, records = Path(name.removeprefix("lines:")), name.startswith("lines:")
    train, val = scratch / "train.txt", scratch / "val.txt"
    for side, text in zip((train, val), split(path.read_text("utf-8-sig"), records), strict=True):
        side.write_bytes(text.encode())

    reading = f"data.format={'lines' if records else 'text'}"
    ours, run = tinygen(train, scratch, f"data.val_source={val}", reading)
    theirs, config = yardstick(train, val).bits_per_byte, run.config
    print_row(
        path.name,
        f"{path.stat().st_size / 1e6:.2f}",
        f"{config.model.layers} x {config.model.width}",
        f"{ours.bits_per_byte:.3f}",
        f"{theirs:.3f}",
        f"{1 - ours.bits_per_byte / theirs:.0%}",
        f"{primed_bzip2(train.read_bytes(), val.read_bytes()):.3f}",
    )


if __name__ == "__main__":
    print_heading("corpus", "MB", "model", "tinygen", "yardstick", "lower by", "bzip2")
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            report(argument, Path(folder))
