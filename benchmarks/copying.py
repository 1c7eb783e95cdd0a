"""What the copy report adds to a sample, for a corpus of any size.

python benchmarks/copying.py CORPUS [KEY=VALUE]...
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tinygen
from tinygen.analysis.copying import CopyFinder
from tinygen.config.load import parse_assignments
from tinygen.inference.text_model import Sample
from tinygen.runs.run import Run

SAMPLE_TOKENS = 200


def seconds(run: Run, samples: list[Sample]) -> float:
    """From opening the tokens and checking their checksums, as `tinygen sample` does."""
    started = time.perf_counter()
    CopyFinder(Run(run.path).intact_corpus()).find(samples)
    return time.perf_counter() - started


def main(source: Path, *assignments: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        run = tinygen.train(source, {"train.steps": 50} | parse_assignments(assignments))
        ids, decode = run.corpus.train.ids, run.corpus.tokenizer.decode
        written = tinygen.load(run).generate_many([""] * 32, seed=0)
        starts = range(0, len(ids), len(ids) // 32 + 1)
        copied = [decode(ids[start : start + SAMPLE_TOKENS].tolist()) for start in starts]
        print(f"{run.corpus.text_bytes / 1e6:.1f} MB, {len(ids):,} tokens")
        for name, texts in (("drawn", written), ("wholly copied", copied)):
            for count in (1, 32):
                samples = [Sample("", text, "length") for text in texts[:count]]
                median = statistics.median(seconds(run, samples) for _ in range(3))
                print(f"{count} {name}: {median:.3f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
