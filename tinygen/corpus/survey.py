"""The first pass over a corpus: checks that every file reads, and measures it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from tinygen import phrases
from tinygen.config.loading import is_local, load_config
from tinygen.config.schema import DataConfig, Format
from tinygen.corpus import events
from tinygen.corpus.progress import Progress, silent
from tinygen.corpus.readers.hints import format_hint
from tinygen.corpus.readers.records import read_records
from tinygen.corpus.readers.text_files import read_blocks
from tinygen.corpus.sources import SourceFile, Sources, find_sources
from tinygen.errors import TinygenError

PROGRESS_BYTES = 1 << 20


@dataclass
class Measured:
    file: SourceFile
    chars: int = 0
    bytes: int = 0
    documents: int = 0
    fingerprint: str = ""  # of the text as read, so blind to encoding, line ends and format
    tune: str = ""  # for a piece of music, a fingerprint that is blind to its key


@dataclass
class Survey:
    train: list[Measured] = field(default_factory=list)
    val: list[Measured] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        parts = "".join(measured.fingerprint for measured in self.train + self.val)
        return hashlib.sha256(parts.encode()).hexdigest()


def survey(sources: Sources, data: DataConfig, progress: Progress) -> Survey:
    """Leaves out empty files, copies, and training files that are also validation files."""
    surveyor = _Surveyor(data, progress)
    val = surveyor.distinct(sources.val)
    train = surveyor.distinct(sources.train)
    notes = list(dict.fromkeys(surveyor.notes))[:5]
    if surveyor.copies:
        copies = phrases.count(surveyor.copies, "file")
        notes.append(
            f"Left out {copies} with the same text as a validation file or an earlier file."
        )
    if surveyor.drum_tracks:
        notes.append(f"Left out {phrases.count(surveyor.drum_tracks, 'drum track')}.")
    if surveyor.unusable and (not train or (sources.val and not val)):
        side = "data.val_source" if train else "data.source"
        heading = f"No MIDI file of {side} is usable. Get fresh copies of these, or give others:"
        raise TinygenError(phrases.indented(heading, surveyor.unusable))
    if surveyor.unusable:
        heading = f"Skipped {phrases.count(len(surveyor.unusable), 'MIDI file')}:"
        notes.append(phrases.indented(heading, surveyor.unusable))
    if surveyor.empty_rows:
        notes.append(f"Skipped {phrases.count(surveyor.empty_rows, 'empty row')}.")
    if train and not (data.format or sources.records):
        largest = max(train, key=lambda measured: measured.bytes)
        hint = format_hint(next(read_blocks(largest.file.path, data.encoding))[:20_000])
        notes += [hint] if hint else []
    return Survey(train, val, notes)


def glance_at(source: str) -> Format | None:
    """Its format, or None if that would take a download. Raises if its start does not read."""
    if not is_local(source):
        return None
    data = load_config({"data.source": source}).data
    first = find_sources(data, silent).train[0]
    if first.format != "midi":
        next(read_records(first, data, note=lambda _: None), None)
    return first.format


class _Surveyor:
    def __init__(self, data: DataConfig, progress: Progress) -> None:
        self.data = data
        self.progress = progress
        self.fingerprints: set[str] = set()
        self.notes: list[str] = []
        self.unusable: list[str] = []
        self.copies = self.empty_rows = self.drum_tracks = self.bytes_read = 0

    def distinct(self, found: list[SourceFile]) -> list[Measured]:
        kept = []
        for measured in map(self._measure, found):
            if measured.fingerprint in self.fingerprints:
                self.copies += 1
            elif measured.bytes:
                self.fingerprints.add(measured.fingerprint)
                kept.append(measured)
        return kept

    def _measure(self, file: SourceFile) -> Measured:
        measured, digest, reported = Measured(file), hashlib.sha256(), 0
        is_text = file.format == "text"
        for text in self._texts(file):
            if file.format == "midi":
                measured.tune = hashlib.sha256(events.in_any_key(text).encode()).hexdigest()
            encoded = text.encode()
            digest.update(encoded if is_text else encoded + b"\xff")  # never part of UTF-8
            measured.chars += len(text)
            measured.bytes += len(encoded)
            measured.documents = 1 if is_text else measured.documents + 1
            if measured.bytes - reported > PROGRESS_BYTES:
                reported = measured.bytes
                self.progress("Reading", self.bytes_read + reported, None)
        self.bytes_read += measured.bytes
        self.progress("Reading", self.bytes_read, None)
        measured.fingerprint = digest.hexdigest()
        return measured

    def _texts(self, file: SourceFile) -> Iterator[str]:
        if file.format == "text":
            return read_blocks(file.path, self.data.encoding)
        return self._piece(file) if file.format == "midi" else self._records(file)

    def _piece(self, file: SourceFile) -> Iterator[str]:
        from tinygen.corpus.readers.midi import UnusableMidiError, read_piece

        try:
            piece = read_piece(file.path)
        except UnusableMidiError as error:
            self.unusable.append(str(error))
        else:
            self.drum_tracks += piece.drum_tracks
            yield events.to_events(piece.notes)

    def _records(self, file: SourceFile) -> Iterator[str]:
        for record in read_records(file, self.data, self.notes.append):
            if record.strip():
                yield record
            else:
                self.empty_rows += 1
