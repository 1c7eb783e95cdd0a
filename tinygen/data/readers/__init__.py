"""From one file to its text. Each format is one entry of `READERS`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tinygen.config.schema import AUTO, DataConfig, Format
from tinygen.data.kinds import MUSIC, RECORDS, TEXT, Kind
from tinygen.data.readers import records, text
from tinygen.data.readers.text import Notes
from tinygen.music.events import to_events


@dataclass(frozen=True)
class Reader:
    """`read` yields a file's records, or for running text, its one document in blocks."""

    kind: Kind
    read: Callable[[Path, DataConfig, Notes], Iterator[str]]
    suffixes: tuple[str, ...] = ()  # of the files that `data.format: auto` gives to it
    is_binary: bool = False


def _read_midi(path: Path, data: DataConfig, notes: Notes) -> Iterator[str]:
    from tinygen.music.midi import read_piece  # only now, as it needs the music extra

    piece = read_piece(path)
    notes.skipped["drum track"] += piece.drum_tracks
    yield to_events(piece.notes)


READERS: dict[Format, Reader] = {
    "text": Reader(TEXT, text.read_text),
    "lines": Reader(RECORDS, text.read_line_records),
    "csv": Reader(RECORDS, records.read_table, (".csv", ".tsv")),
    "jsonl": Reader(RECORDS, records.read_json_lines, (".jsonl", ".ndjson")),
    "midi": Reader(MUSIC, _read_midi, (".mid", ".midi", ".kar"), is_binary=True),
}


def format_of(path: Path) -> Format:
    """By its name alone."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, reader in READERS.items() if suffix in reader.suffixes), "text")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    format: Format

    @property
    def kind(self) -> Kind:
        return READERS[self.format].kind

    def read(self, data: DataConfig, notes: Notes | None = None) -> Iterator[str]:
        """As its reader does, less any empty records."""
        notes = notes or Notes()
        is_text = not self.kind.is_records
        for part in READERS[self.format].read(self.path, data, notes):
            if is_text or part.strip():
                yield part
            else:
                notes.skipped["empty row"] += 1


def source_file(path: Path, data: DataConfig) -> SourceFile:
    """The file, with the format that these settings read it in."""
    return SourceFile(path, format_of(path) if data.format == AUTO else data.format)
