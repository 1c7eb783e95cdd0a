"""Decoding speed against `transformers` and llama.cpp, what top-p and top-k cost, and start-up.

python benchmarks/decoding.py CHECKPOINT      everything, for a model that tinygen trained
python benchmarks/decoding.py --pretrained    llama.cpp, top-p and top-k, for SmolLM2 and gpt2
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from processes import print_heading, print_row, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygen
from tinygen.config.schema import Sampling
from tinygen.inference.text_model import TextModel

PROMPT = "this is a"
TOKENS = 200
ROUNDS = 9
PRETRAINED = ("hf:HuggingFaceTB/SmolLM2-135M", "hf:openai-community/gpt2")
PRETRAINED_TOKENS = 64


def median_seconds(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that a drift in the machine's speed falls on all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + ROUNDS):
        for job, seconds in zip(jobs, times, strict=True):
            started = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds[1:]) for seconds in times]


def seconds_to_draw(model: TextModel, streams: int, tokens: int, **options: Any) -> float:
    endless = replace(model, metadata=replace(model.metadata, end_tokens=[]))
    started = time.perf_counter()
    pieces = endless.pieces([PROMPT] * streams, Sampling(max_tokens=tokens, **options))
    assert sum(1 for _ in pieces) == streams * tokens
    return time.perf_counter() - started


def llama_cpp_speed(gguf: Path, tokens: int) -> float:
    """llama-bench only runs the model. Our own figure includes the prompt, drawing and decoding."""
    flags = f"-t {torch.get_num_threads()} -ngl 0 -p 0 -n {tokens} -r 1 -o json".split()
    done = subprocess.run(["llama-bench", "-m", gguf, *flags], capture_output=True, check=True)
    return float(json.loads(done.stdout)[0]["avg_ts"])


def report_llama_cpp(names: list[str], tokens: int) -> None:
    if not shutil.which("llama-bench"):
        print("llama.cpp is not on PATH, so it is left out.")
        return
    print_heading("one stream in f32", "tinygen, tokens/s", "llama.cpp, tokens/s", "ratio")
    for name in names:
        model = tinygen.load(name, "cpu")
        with tempfile.TemporaryDirectory() as folder:
            gguf = tinygen.export(name, out=Path(folder, "model.gguf"))
            rounds = [
                (tokens / seconds_to_draw(model, 1, tokens), llama_cpp_speed(gguf, tokens))
                for _ in range(1 + ROUNDS)
            ]
        a, b = map(statistics.median, zip(*rounds[1:], strict=True))
        print_row(Path(name).name, f"{a:,.0f}", f"{b:,.0f}", f"{a / b:.2f}")


def report_truncation(name: str, tokens: int) -> None:
    model = tinygen.load(name, "cpu")
    choices: dict[str, dict[str, Any]] = {
        "neither": {},
        "`--top-p 0.9`": {"top_p": 0.9},
        "`--top-k 40`": {"top_k": 40},
    }
    jobs = (partial(seconds_to_draw, model, 32, tokens, **each) for each in choices.values())
    times = median_seconds(*jobs)
    print_heading(f"{Path(name).name}, 32 streams", "tokens/s", "time")
    for label, seconds in zip(choices, times, strict=True):
        print_row(label, f"{32 * tokens / seconds:,.0f}", f"{seconds / times[0] - 1:+.0%}")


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
    report_llama_cpp([str(checkpoint)], TOKENS)
    report_truncation(str(checkpoint), TOKENS)
    report_start_up(checkpoint)


def main_pretrained() -> None:
    report_llama_cpp([*PRETRAINED], PRETRAINED_TOKENS)
    report_truncation(PRETRAINED[0], PRETRAINED_TOKENS // 4)


if __name__ == "__main__":
    if sys.argv[1] == "--pretrained":
        main_pretrained()
    else:
        main(Path(sys.argv[1]).resolve())
