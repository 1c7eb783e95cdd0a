"""Where samples go: to the terminal as they are made, or whole to a file, with what they copied."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tinygen import files, phrases
from tinygen.analysis import novelty
from tinygen.analysis.copying import Copied, TrainingText, describe_copying
from tinygen.cli import console, sample_music
from tinygen.config.schema import Sampling
from tinygen.inference.text_model import Piece, Sample, TextModel

Write = Callable[[str], object]
Drawn = tuple[Sample, Copied | None]

RULE = "---\n"
SAMPLES_PER_SEARCH = 4096  # each search reads the whole training text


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
        if not (self.as_json or self.novel):
            pieces = self.model.pieces(prompts, self.sampling)
            return [*self._searched(self._printing(pieces, prompts, write))]
        drawn = [*self._searched(self.model.samples(prompts, self.sampling))]
        if self.as_json:
            write("".join(json.dumps(_as_json(*each)) + "\n" for each in drawn))
        else:
            whole = (Piece(at, sample.text, sample.reason) for at, (sample, _) in enumerate(drawn))
            [*self._printing(whole, prompts, write)]
        return drawn

    def _as_music(self, prompts: list[str], out: Path) -> list[Drawn]:
        drawn = [*self._searched(self.model.samples(prompts, self.sampling))]
        for (sample, copied), path in zip(drawn, sample_music.names(out, len(drawn)), strict=True):
            saved = sample_music.save(sample, path)
            if self.as_json:
                console.write_json(_as_json(sample, copied) | saved)
        return drawn

    def _printing(
        self, pieces: Iterable[Piece], prompts: list[str], write: Write
    ) -> Iterator[Sample]:
        text, started, needs_rule = "", False, False
        for piece in pieces:
            prompt, text = prompts[piece.sample], text + piece.text
            opening = "" if started else RULE * needs_rule + prompt
            write(opening + piece.text + ("\n" if piece.reason else ""))
            started = not piece.reason
            if piece.reason:
                # Records go one to a line, until one has lines of its own.
                needs_rule |= not self.model.tokenizer.records or "\n" in prompt + text
                yield Sample(prompt, text, piece.reason)
                text = ""

    def _searched(self, samples: Iterator[Sample]) -> Iterator[Drawn]:
        if (text := self.training_text) is None:
            yield from ((sample, None) for sample in samples)
            return
        while some := [*islice(samples, SAMPLES_PER_SEARCH)]:
            drawn = [*zip(some, text.find(some), strict=True)]
            yield from (
                novelty.renewed(drawn, self.model, self.sampling, text) if self.novel else drawn
            )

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


def _as_json(sample: Sample, copied: Copied | None) -> dict[str, Any]:
    found = copied and {"share": copied.share, "longest": copied.longest, "exact": copied.exact}
    return sample._asdict() | {"copied": found}
