"""What `tinygen sample` does for a music model: MIDI in, and MIDI or a piano roll out."""

from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinygen import files, phrases
from tinygen.cli import console
from tinygen.corpus.events import Note, to_events, to_notes
from tinygen.corpus.file_types import MIDI_SUFFIXES
from tinygen.errors import UsageError

if TYPE_CHECKING:
    from tinygen.inference.text_model import Sample

PICTURE_SUFFIX = ".png"
AUDIO_SUFFIXES = (".wav", ".mp3", ".ogg", ".flac", ".m4a")


def is_music_file(out: Path) -> bool:
    return out.suffix.lower() in (*MIDI_SUFFIXES, PICTURE_SUFFIX)


def advise_on(out: Path | None, as_json: bool) -> None:
    if out and out.suffix.lower() in AUDIO_SUFFIXES:
        raise UsageError(f"tinygen writes no audio. Write {out.stem}.mid, and open it in a player.")
    if not (out or as_json):
        console.say("These are musical events. To hear them, add --out tune.mid.")


def read_opening(path: Path) -> str:
    from tinygen.corpus.readers.midi import UnusableMidiError, read_piece

    try:
        piece = read_piece(path)
    except UnusableMidiError as error:
        raise UsageError(f"{error}. Give another --prompt-file.") from None
    if piece.drum_tracks:
        console.say(f"Left out {phrases.count(piece.drum_tracks, 'drum track')}.")
    return to_events(piece.notes)


def names(out: Path, wanted: int) -> list[Path]:
    """Several are numbered, passing over the numbers that are taken."""
    numbered = (out.with_stem(f"{out.stem}-{number}") for number in count(1))
    free = (path for path in numbered if not (path.exists() or path.is_symlink()))
    return [out] if wanted == 1 else [*islice(free, wanted)]


def save(sample: "Sample", path: Path) -> dict[str, Any]:
    """The prompt and its continuation. Returns what --json adds."""
    notes, skipped = to_notes(f"{sample.prompt} {sample.text}")
    opening_ms = max((note.start + 1 for note in to_notes(sample.prompt).notes), default=0)
    _write(notes, opening_ms, path)
    length = phrases.duration(max((note.end for note in notes), default=0) / 1000)
    faults = f", {phrases.count(skipped, 'impossible event')} skipped" if skipped else ""
    console.say(f"Wrote {path}: {phrases.count(len(notes), 'note')}, {length}{faults}")
    return {"file": str(path), "notes": len(notes), "skipped_events": skipped}


def _write(notes: list[Note], opening_ms: float, path: Path) -> None:
    with files.staged(path) as draft:
        if path.suffix.lower() == PICTURE_SUFFIX:
            from tinygen.analysis.piano_roll import piano_roll

            piano_roll(notes, opening_ms).savefig(draft, format="png", dpi=120)
        else:
            from tinygen.corpus.readers.midi import midi_bytes

            draft.write_bytes(midi_bytes(notes))
