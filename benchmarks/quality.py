"""`make bench`: the yardstick and tinygen in turn on Tiny Shakespeare. Leave the machine idle.

W is the yardstick's wall time in the same run. tinygen's rows are medians over seeds, except that
of the --minutes, only the longest is repeated.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import decoding
import torch
from plot import plot
from processes import HERE, Result, print_heading, print_row, tinygen, yardstick

from tinygen.config.load import load_config
from tinygen.data.download import silent
from tinygen.data.sources import find_sources
from tinygen.hf.folder import read_spec
from tinygen.model.devices import DTYPES
from tinygen.runs.run import Run

CONFIGS = HERE.parent / "configs"
SEEDS = 3
TRAIN_BYTES = 1_003_854  # nanoGPT's split
SHORTER_YARDSTICKS = (250, 500, 1000)


def shakespeare_split(parts: list[Path], folder: Path) -> tuple[Path, Path]:
    """From files that join to make the corpus. With none, it is downloaded."""
    if not parts:
        found = find_sources(load_config(CONFIGS / "shakespeare.yaml").data, silent)
        parts = [file.path for file in found.train]
    text = b"".join(part.read_bytes() for part in parts)
    train, val = folder / "train.txt", folder / "val.txt"
    train.write_bytes(text[:TRAIN_BYTES])
    val.write_bytes(text[TRAIN_BYTES:])
    return train, val


class Bench:
    def __init__(self, train: Path, val: Path) -> None:
        self.train, self.val = train, val
        self.results: dict[str, Result] = {}
        self.yardstick = yardstick(train, val)
        self.print_heading()
        self.print("yardstick", [self.yardstick])

    def measure(self, name: str, config: Path, *settings: str, seeds: int = SEEDS) -> Run:
        data = (f"data.source={self.train}", f"data.val_source={self.val}")
        trials = [
            tinygen(config, self.train.parent, *data, *settings, f"seed={seed}")
            for seed in range(seeds)
        ]
        self.results[name] = self.print(name, [result for result, _ in trials])
        return trials[0][1]

    def print_heading(self) -> None:
        print_heading("run", "bits per byte", "seconds", "W", "each seed")

    def print(self, name: str, results: list[Result]) -> Result:
        bits = statistics.median(result.bits_per_byte for result in results)
        seconds = statistics.median(result.seconds for result in results)
        each = ", ".join(f"{r.bits_per_byte:.3f} in {r.seconds:.1f} s" for r in results)
        ws = seconds / self.yardstick.seconds
        print_row(name, f"{bits:.3f}", f"{seconds:.1f}", f"{ws:.3f}", each)
        return Result(bits, seconds)


def report_arithmetic(runs: list[Run]) -> None:
    """Counts only the products with weight matrices, over the time of whole steps."""
    print_heading("precision", "training, GFLOP/s", "bare matmul, GFLOP/s")
    for precision, run in {run.config.train.precision or "fp32": run for run in runs}.items():
        weights = read_spec(run.checkpoints()[0].path).matmul_parameters
        tokens_per_second = sum(r.tokens for r in run.metrics) / sum(r.seconds for r in run.metrics)
        matrix = torch.randn(1024, 1024, dtype=DTYPES[precision])
        started, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < 2:
            torch.mm(matrix, matrix)
            products += 1
        bare = products * 2 * 1024**3 / seconds
        print_row(precision, f"{6 * weights * tokens_per_second / 1e9:.0f}", f"{bare / 1e9:.0f}")


def main(train: Path, val: Path, seeds: int, minutes: list[float], picture: Path | None) -> None:
    bench = Bench(train, val)
    bench.measure("sprint", CONFIGS / "sprint.yaml")
    runs = [bench.measure("default", train)]
    if runs[0].config.train.precision != "fp32":  # what a CPU without bf16 gets
        runs.append(bench.measure("default in fp32", train, "train.precision=fp32"))
        del bench.results["default in fp32"]
    report_arithmetic(runs)
    decoding.main(runs[0].ranked()[0].path)

    if minutes:
        bench.print_heading()
    for length in minutes:
        repeats = seeds if length == max(minutes) else 1
        bench.measure(f"{length:g} min", train, f"train.minutes={length}", seeds=repeats)
    if picture:
        classic = {f"{steps:,} steps": yardstick(train, val, steps) for steps in SHORTER_YARDSTICKS}
        classic["2,000 steps: W"] = bench.yardstick
        picture.parent.mkdir(parents=True, exist_ok=True)
        plot({"yardstick": classic, "tinygen": bench.results}, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="*", help="Tiny Shakespeare, whole or in parts")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="for the longest run")
    parser.add_argument("--minutes", type=float, nargs="*", default=[1, 3, 10])
    parser.add_argument("--plot", type=Path, help="where to write a PNG")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        split = shakespeare_split(arguments.corpus, Path(scratch))
        main(*split, arguments.seeds, arguments.minutes, arguments.plot)
