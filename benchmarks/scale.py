"""Time and peak memory of `tinygen tokenize` on large and awkward corpora. Linux only.

    sudo apt-get install dict-freedict-deu-eng
    python benchmarks/scale.py /usr/share/dictd/freedict-deu-eng.dict.dz

Each corpus is built from the given gzipped text, repeated if it is too short, and is tokenized by
a whole process with nothing cached. It needs 2 GB of temporary disk.
"""

import argparse
import gzip
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

BLOCK_CHARS = 100_000


def as_it_is(text: str) -> str:
    return text


def one_line(text: str) -> str:
    return text.replace("\n", " ")


def no_spaces(text: str) -> str:
    return "".join(text.split())


def dna(text: str) -> str:
    return "".join(random.choices("ACGT", k=len(text)))


CASES: list[tuple[str, int, Callable[[str], str], str]] = [  # name, MB, reshaping, format
    ("text", 10, as_it_is, "text"),
    ("text", 100, as_it_is, "text"),
    ("text", 1000, as_it_is, "text"),
    ("lines", 10, as_it_is, "lines"),
    ("lines", 100, as_it_is, "lines"),
    ("one line", 20, one_line, "text"),
    ("one line", 200, one_line, "text"),
    ("no spaces", 10, no_spaces, "text"),
    ("no spaces", 100, no_spaces, "text"),
    ("ACGT", 20, dna, "text"),
    ("ACGT", 200, dna, "text"),
]


def build(source: Path, target: Path, megabytes: int, reshape: Callable[[str], str]) -> None:
    with gzip.open(source, "rt", encoding="utf-8") as text, target.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            if not (block := text.read(BLOCK_CHARS)):
                text.seek(0)
            file.write(reshape(block).encode())


def measure(corpus: Path, format: str) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    command = [
        sys.executable,
        "-m",
        "tinygen",
        "tokenize",
        corpus.name,
        f"--set=data.format={format}",
    ]
    log, started = corpus.with_suffix(".log"), time.perf_counter()
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=corpus.parent, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text())
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def main(source: Path, largest: int) -> None:
    random.seed(0)
    print("| corpus | MB | seconds | peak MB |\n|---|---|---|---|")
    for name, megabytes, reshape, format in (case for case in CASES if case[1] <= largest):
        with tempfile.TemporaryDirectory() as folder:
            build(source, Path(folder, "corpus.txt"), megabytes, reshape)
            seconds, peak = measure(Path(folder, "corpus.txt"), format)
        print(f"| {name} | {megabytes:,} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a gzipped UTF-8 text")
    parser.add_argument("--largest", type=int, default=1000, help="skip corpora over this many MB")
    arguments = parser.parse_args()
    main(arguments.source, arguments.largest)
