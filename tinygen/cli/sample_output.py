"""Where samples go: to the terminal as they are made, or whole to a file, with what they copied."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from tinygen import files, formatting
from tinygen.analysis.copying import (
    NOVEL_TRIES,
    Copied,
    TrainingText,
    describe_copying,
    redraw_copies,
)
from tinygen.cli import console
from tinygen.config.schema import Sampling
from tinygen.data.readers import READERS
from tinygen.errors import UsageError
from tinygen.inference.text_model import Sample, TextModel, samples_at_once
from tinygen.music.events import Note, to_notes

Write = Callable[[str], object]
Drawn = tuple[Sample, Copied | None]

RULE = "---\n"
SAMPLES_PER_SEARCH = 4096  # at most. Each search reads the whole training text.
PICTURE_SUFFIX = ".png"
AUDIO_SUFFIXES = (".wav", ".mp3", ".ogg", ".flac", ".m4a")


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
        elif is_music_file(self.out):
            drawn = self._as_music(prompts, self.out)
        else:
            with files.staged(self.out) as draft, draft.open("w", encoding="utf-8") as file:
                drawn = self._as_text(prompts, file.write)
            console.say(f"Wrote {self.out}")
        self._remark(drawn)

    def _as_text(self, prompts: list[str], write: Write) -> list[Drawn]:
        printer = _Printer(write, self.model.kind.is_records)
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
        for (sample, copied), path in zip(drawn, _music_paths(out, len(drawn)), strict=True):
            saved = _save_music(sample, path)
            if self.as_json:
                console.write_json(_as_json(sample, copied) | saved)
        return drawn

    def _searched(self, samples: Iterator[Sample]) -> Iterator[Drawn]:
        if (text := self.training_text) is None:
            yield from ((sample, None) for sample in samples)
            return
        seeds = np.random.default_rng(self.sampling.seed)
        size = samples_at_once(self.model.decoder.spec)  # the first results come soon
        while batch := [*islice(samples, size)]:
            drawn = [*zip(batch, text.find(batch), strict=True)]
            if self.novel:
                drawn = redraw_copies(drawn, self.model, self.sampling, text, seeds)
            yield from drawn
            size = min(2 * size, SAMPLES_PER_SEARCH)

    def _remark(self, drawn: list[Drawn]) -> None:
        kind = self.model.kind
        if kind.is_records and (cut := sum(sample.reason == "length" for sample, _ in drawn)):
            console.say(f"{formatting.count(cut, kind.document)} did not end within --max-tokens.")
        if found := [copied for _, copied in drawn if copied]:
            console.say(describe_copying(found, kind))
        if self.novel and (stale := sum(not copied.is_new for copied in found)):
            console.say(
                f"{formatting.count(stale, 'sample')} would not come out new, so the least "
                f"copied of up to {NOVEL_TRIES} tries is kept. Raise --temperature, or train on "
                "more text."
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


def is_music_file(out: Path) -> bool:
    return out.suffix.lower() in (*READERS["midi"].suffixes, PICTURE_SUFFIX)


def advise_on(out: Path | None, as_json: bool) -> None:
    if out and out.suffix.lower() in AUDIO_SUFFIXES:
        raise UsageError(f"tinygen writes no audio. Write {out.stem}.mid, and open it in a player.")
    if not (out or as_json):
        console.say("These are musical events. To hear them, add --out tune.mid.")


def _music_paths(out: Path, wanted: int) -> list[Path]:
    """Several are numbered, passing over the numbers that are taken."""
    numbered = (out.with_stem(f"{out.stem}-{number}") for number in count(1))
    free = (path for path in numbered if not (path.exists() or path.is_symlink()))
    return [out] if wanted == 1 else [*islice(free, wanted)]


def _save_music(sample: Sample, path: Path) -> dict[str, Any]:
    """The prompt and its continuation. Returns what --json adds."""
    notes, skipped = to_notes(f"{sample.prompt} {sample.text}")
    opening_ms = max((note.start + 1 for note in to_notes(sample.prompt).notes), default=0)
    _write_notes(notes, opening_ms, path)
    length = formatting.duration(max((note.end for note in notes), default=0) / 1000)
    faults = f", {formatting.count(skipped, 'impossible event')} skipped" if skipped else ""
    console.say(f"Wrote {path}: {formatting.count(len(notes), 'note')}, {length}{faults}")
    return {"file": str(path), "notes": len(notes), "skipped_events": skipped}


def _write_notes(notes: list[Note], opening_ms: float, path: Path) -> None:
    with files.staged(path) as draft:
        if path.suffix.lower() == PICTURE_SUFFIX:
            from tinygen.music.piano_roll import piano_roll

            piano_roll(notes, opening_ms).savefig(draft, format="png", dpi=120)
        else:
            from tinygen.music.midi import midi_bytes

            draft.write_bytes(midi_bytes(notes))
