"""Decoding speed against `transformers` on the same checkpoint, and start-up against torch's.

python benchmarks/decoding.py CHECKPOINT
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from processes import print_heading, print_row, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygen
from tinygen.config.schema import Sampling

PROMPT = "this is a"
TOKENS = 200
ROUNDS = 9


def median_seconds(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that a drift in the machine's speed falls on all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + ROUNDS):
        for job, seconds in zip(jobs, times, strict=True):
            started = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds[1:]) for seconds in times]


def report_streams(checkpoint: Path) -> None:
    """Text in, text out, drawn at the same temperature from the whole vocabulary."""
    ours = tinygen.load(checkpoint, "cpu")
    theirs: Any = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)

    def with_ours(streams: int) -> None:
        pieces = ours.pieces([PROMPT] * streams, Sampling(max_tokens=TOKENS))
        assert sum(1 for _ in pieces) == streams * TOKENS

    def with_theirs(streams: int) -> None:
        inputs = tokenizer([PROMPT] * streams, return_tensors="pt")
        ids = theirs.generate(**inputs, max_new_tokens=TOKENS, top_k=0)
        assert ids.size(1) == inputs.input_ids.size(1) + TOKENS
        tokenizer.batch_decode(ids)

    print_heading("streams", "tinygen, tokens/s", "`transformers`, tokens/s", "ratio")
    for streams in (1, 32):
        a, b = median_seconds(partial(with_ours, streams), partial(with_theirs, streams))
        tokens = streams * TOKENS
        print_row(streams, f"{tokens / a:,.0f}", f"{tokens / b:,.0f}", f"{b / a:.1f}")


def report_start_up(checkpoint: Path) -> None:
    sample = ("sample", checkpoint, "--prompt", PROMPT, f"--max-tokens={TOKENS}", "--device=cpu")
    commands = {
        '`python -c "import torch"`': ("-c", "import torch"),
        f"`tinygen sample`, {TOKENS} tokens": ("-m", "tinygen", *sample),
        "`tinygen --help`": ("-m", "tinygen", "--help"),
    }
    times = median_seconds(*(partial(timed, *c, folder=checkpoint) for c in commands.values()))
    print_heading("command", "seconds", "ratio")
    for name, seconds in zip(commands, times, strict=True):
        print_row(name, f"{seconds:.2f}", f"{seconds / times[0]:.2f}")


def main(checkpoint: Path) -> None:
    report_streams(checkpoint)
    report_start_up(checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
