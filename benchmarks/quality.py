"""Time tinygen's defaults against the yardstick, as whole processes with nothing cached.

    python benchmarks/quality.py TRAIN.txt VAL.txt --seeds 3

W is the yardstick's wall time in the same run. Leave the machine otherwise idle.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

YARDSTICK = Path(__file__).resolve().parent / "yardstick.py"


def timed(*arguments: str | Path) -> tuple[dict[str, Any], float]:
    """Run Python in an empty folder; return its JSON result and its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True)
        seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout), seconds


def main(train: Path, val: Path, seeds: int) -> None:
    result, w = timed(YARDSTICK, train, val)
    print("| trainer | bits per byte | seconds | W |\n|---|---|---|---|")
    print(f"| yardstick | {result['bits_per_byte']:.3f} | {w:.0f} | 1.00 |", flush=True)
    for seed in range(seeds):
        settings = (f"--set=data.val_source={val}", f"--set=seed={seed}", "--set=train.device=cpu")
        result, seconds = timed("-m", "tinygen", "train", train, *settings, "--json")
        cells = f"{result['val_bits_per_byte']:.3f} | {seconds:.0f} | {seconds / w:.2f}"
        print(f"| tinygen, seed {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.train.resolve(), arguments.val.resolve(), arguments.seeds)
