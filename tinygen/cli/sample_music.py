"""What `tinygen sample` does for a music model: MIDI in, and MIDI or a piano roll out."""

from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tinygen import files, phrases
from tinygen.cli import console
from tinygen.config.schema import Sampling
from tinygen.corpus.events import Note, to_events, to_notes
from tinygen.corpus.file_types import MIDI_SUFFIXES
from tinygen.errors import UsageError

if TYPE_CHECKING:
    from tinygen.inference.text_model import TextModel

PICTURE_SUFFIX = ".png"


def is_music_file(out: Path) -> bool:
    return out.suffix.lower() in (*MIDI_SUFFIXES, PICTURE_SUFFIX)


def read_opening(path: Path) -> str:
    from tinygen.corpus.midi import UnusableMidiError, read_piece

    try:
        piece = read_piece(path)
    except UnusableMidiError as error:
        raise UsageError(f"{error}. Give another --prompt-file.") from None
    if piece.drum_tracks:
        console.say(f"Left out {phrases.count(piece.drum_tracks, 'drum track')}.")
    return to_events(piece.notes)


def save_pieces(
    model: "TextModel", prompts: list[str], sampling: Sampling, out: Path, as_json: bool
) -> None:
    """Each file holds its prompt and the continuation."""
    paths = [out] if len(prompts) == 1 else islice(_free_names(out), len(prompts))
    for path, sample in zip(paths, model.samples(prompts, sampling), strict=True):
        notes, skipped = to_notes(f"{sample.prompt} {sample.text}")
        opening_ms = max((note.start + 1 for note in to_notes(sample.prompt).notes), default=0)
        _save(notes, opening_ms, path)

        length = phrases.duration(max((note.end for note in notes), default=0) / 1000)
        facts = [phrases.count(len(notes), "note"), length]
        facts += [f"{phrases.count(skipped, 'impossible event')} skipped"] * bool(skipped)
        facts += ["cut off at --max-tokens"] * (sample.reason == "length")
        console.say(f"Wrote {path}: {', '.join(facts)}")
        if as_json:
            saved = {"file": str(path), "notes": len(notes), "skipped_events": skipped}
            console.write_json(sample._asdict() | saved)


def _free_names(out: Path) -> Iterator[Path]:
    numbered = (out.with_stem(f"{out.stem}-{number}") for number in count(1))
    return (path for path in numbered if not (path.exists() or path.is_symlink()))


def _save(notes: list[Note], opening_ms: float, path: Path) -> None:
    with files.staged(path) as draft:
        if path.suffix.lower() == PICTURE_SUFFIX:
            from tinygen.analysis.piano_roll import piano_roll

            piano_roll(notes, opening_ms).savefig(draft, format="png", dpi=120)
        else:
            from tinygen.corpus.midi import midi_bytes

            draft.write_bytes(midi_bytes(notes))
