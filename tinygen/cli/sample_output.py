"""Where samples go: to the terminal as they are made, or whole to a file, with what they copied."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tinygen import files, phrases
from tinygen.analysis import novelty
from tinygen.analysis.copying import Copied, TrainingText, describe_copying
from tinygen.cli import console, sample_music
from tinygen.config.schema import Sampling
from tinygen.inference.text_model import Sample, TextModel, samples_at_once

Write = Callable[[str], object]
Drawn = tuple[Sample, Copied | None]

RULE = "---\n"
SAMPLES_PER_SEARCH = 4096  # at most. Each search reads the whole training text.


@dataclass(frozen=True)
class Output:
    model: TextModel
    training_text: TrainingText | None
    sampling: Sampling
    novel: bool
    as_json: bool
    out: Path | None

    def show(self, prompts: list[str]) -> None:
        if self.out is None:
            drawn = self._as_text(prompts, console.write)
        elif sample_music.is_music_file(self.out):
            drawn = self._as_music(prompts, self.out)
        else:
            with files.staged(self.out) as draft, draft.open("w", encoding="utf-8") as file:
                drawn = self._as_text(prompts, file.write)
            console.say(f"Wrote {self.out}")
        self._remark(drawn)

    def _as_text(self, prompts: list[str], write: Write) -> list[Drawn]:
        printer = _Printer(write, self.model.tokenizer.records)
        if not (self.as_json or self.novel):
            return [*self._searched(self.model.samples(prompts, self.sampling, printer.add))]
        drawn = []  # each sample must wait for its search
        for sample, copied in self._searched(self.model.samples(prompts, self.sampling)):
            drawn.append((sample, copied))
            if self.as_json:
                write(json.dumps(_as_json(sample, copied)) + "\n")
            else:
                printer.add(sample.prompt, sample.text, ends=True)
        return drawn

    def _as_music(self, prompts: list[str], out: Path) -> list[Drawn]:
        drawn = [*self._searched(self.model.samples(prompts, self.sampling))]
        for (sample, copied), path in zip(drawn, sample_music.names(out, len(drawn)), strict=True):
            saved = sample_music.save(sample, path)
            if self.as_json:
                console.write_json(_as_json(sample, copied) | saved)
        return drawn

    def _searched(self, samples: Iterator[Sample]) -> Iterator[Drawn]:
        if (text := self.training_text) is None:
            yield from ((sample, None) for sample in samples)
            return
        seeds = np.random.default_rng(self.sampling.seed)
        size = samples_at_once(self.model.decoder.shape)  # the first results come soon
        while batch := [*islice(samples, size)]:
            drawn = [*zip(batch, text.find(batch), strict=True)]
            if self.novel:
                drawn = novelty.renewed(drawn, self.model, self.sampling, text, seeds)
            yield from drawn
            size = min(2 * size, SAMPLES_PER_SEARCH)

    def _remark(self, drawn: list[Drawn]) -> None:
        tokenizer = self.model.tokenizer
        if tokenizer.records and (cut := sum(sample.reason == "length" for sample, _ in drawn)):
            noun = "piece" if tokenizer.music else "record"
            console.say(f"{phrases.count(cut, noun)} did not end within --max-tokens.")
        if found := [copied for _, copied in drawn if copied]:
            console.say(describe_copying(found, tokenizer.music))
        if self.novel and (stale := sum(not copied.is_new for copied in found)):
            console.say(
                f"{phrases.count(stale, 'sample')} would not come out new, so the least copied of "
                f"up to {novelty.TRIES} tries stands. Raise --temperature, or train on more text."
            )


class _Printer:
    """Each sample after its prompt. Records go one to a line, until one has lines of its own."""

    def __init__(self, write: Write, records: bool) -> None:
        self.write = write
        self.is_multiline = not records
        self.is_first = self.is_between_samples = True

    def add(self, prompt: str, text: str, ends: bool) -> None:
        if self.is_between_samples:
            text = prompt + text
            if self.is_multiline and not self.is_first:
                self.write(RULE)
        self.write(text + "\n" if ends else text)
        self.is_multiline |= "\n" in text
        self.is_first, self.is_between_samples = False, ends


def _as_json(sample: Sample, copied: Copied | None) -> dict[str, Any]:
    found = copied and {"share": copied.share, "longest": copied.longest, "exact": copied.exact}
    return sample._asdict() | {"copied": found}
