"""Decides what is held out for validation, so that the score is one of unseen text."""

import zlib
from collections.abc import Iterator
from itertools import chain

from tinygen import formatting
from tinygen.config.schema import DataConfig
from tinygen.data.kinds import MUSIC, TEXT
from tinygen.data.survey import Measured, Survey
from tinygen.data.tokens import CHUNK_CHARS, Chunk, chunks_of, last_safe_cut
from tinygen.music.events import transposed

MAX_HELD_OUT_BYTES = 250_000  # enough for a steady score, and a second or two to compute
MIN_HELD_OUT_BYTES = 32  # less would pick the best checkpoint by chance
MANY_FILES = 20


class Split:
    """Iterates over (held out?, chunk), the same each time, reading the files afresh."""

    def __init__(self, survey: Survey, data: DataConfig, max_held_out: float) -> None:
        self.survey = survey
        self.data = data
        self.total_bytes = sum(measured.bytes for measured in survey.train + survey.val)
        wanted = min(data.val_fraction * self.total_bytes, MAX_HELD_OUT_BYTES, max_held_out)
        self.quota = 0 if data.val_source or wanted < MIN_HELD_OUT_BYTES else wanted
        self.records_also_in_val = 0
        if all(held_out for held_out, _ in self):  # a handful of records can all fall that way
            self.quota = 0

    def __iter__(self) -> Iterator[tuple[bool, Chunk]]:
        splits = {TEXT.name: self._split_text, MUSIC.name: self._split_pieces}
        split = splits.get(self.survey.train[0].source.kind.name, self._split_records)
        val = ((True, chunk) for file in self.survey.val for chunk in read_chunks(file, self.data))
        return chain(split(), val)

    def notes(self, val_bytes: int) -> list[str]:
        """What to tell the user, once it has been iterated over."""
        notes = []
        if self.records_also_in_val:
            records = formatting.count(self.records_also_in_val, "record")
            notes.append(f"Left out of training {records} that data.val_source also has.")
        if not val_bytes and (self.data.val_fraction or self.data.val_source):
            notes.append(
                "Too little text to hold any out: validation is off, and best means latest."
            )
        return notes

    def _split_pieces(self) -> Iterator[tuple[bool, Chunk]]:
        """Whole pieces, with a tune's versions in every key on the same side."""
        held_out, in_val = self._held_out_tunes(), {file.tune for file in self.survey.val}
        files = [file for file in self.survey.train if file.tune not in in_val]
        self.records_also_in_val = len(self.survey.train) - len(files)
        for file in files:
            [piece], is_held = file.source.read(self.data), file.tune in held_out
            reach = 0 if is_held else self.data.transpose
            for semitones in range(-reach, reach + 1):
                if version := transposed(piece, semitones):
                    yield from ((is_held, chunk) for chunk in chunks_of([version]))

    def _held_out_tunes(self) -> set[str]:
        """Pieces are few and long, so a lottery for each could well draw none."""
        sizes = {file.tune: file.bytes for file in self.survey.train}
        tunes, remaining = set(), self.quota
        for tune in sorted(sizes):
            if sizes[tune] <= remaining:
                tunes.add(tune)
                remaining -= sizes[tune]
        return tunes or ({min(sizes, key=sizes.__getitem__)} if self.quota else set())

    def _split_records(self) -> Iterator[tuple[bool, Chunk]]:
        """By a hash of the text, so that every copy of a record lands on the same side."""
        threshold = self.quota / self.total_bytes * 2**32
        in_val = {record for file in self.survey.val for record in file.source.read(self.data)}
        self.records_also_in_val = 0
        for file in self.survey.train:
            for record in file.source.read(self.data):
                if record in in_val:
                    self.records_also_in_val += 1
                    continue
                # The multiplication scatters the checksums of records that are nearly alike.
                is_drawn = zlib.crc32(record.encode()) * 2654435761 % 2**32 < threshold
                if len(record) <= CHUNK_CHARS:  # millions of these cannot each afford a generator
                    yield is_drawn, Chunk(record, True)
                else:
                    held_out = is_drawn and len(record) <= MAX_HELD_OUT_BYTES
                    yield from ((held_out, chunk) for chunk in chunks_of([record]))

    def _split_text(self) -> Iterator[tuple[bool, Chunk]]:
        tails = self._tail_shares()
        for file in self.survey.train:
            tail = round(file.chars * tails.get(file.fingerprint, 0))
            yield from _hold_out_tail(read_chunks(file, self.data), file.chars - tail, tail)

    def _tail_shares(self) -> dict[str, float]:
        """A few files each give up a tail. Of many, a scattered few do, and short ones go whole."""
        files, share = self.survey.train, self.quota / self.total_bytes
        if len(files) < MANY_FILES:
            return {file.fingerprint: share for file in files}
        shares = {}
        # Short files and long ones each give their own share, so that neither stands in for both.
        for whole in (True, False):
            group = [file for file in files if (file.bytes <= self.quota / 2) == whole]
            remaining = share * sum(file.bytes for file in group)
            for file in sorted(group, key=lambda file: file.fingerprint):
                tail = file.bytes if whole else max(share * file.bytes, self.quota / MANY_FILES)
                if remaining > 0 and tail <= remaining + self.quota / 10:
                    shares[file.fingerprint] = tail / file.bytes
                    remaining -= tail
        return shares


def read_chunks(measured: Measured, data: DataConfig) -> Iterator[Chunk]:
    parts = measured.source.read(data)
    if not measured.source.kind.is_records:
        return chunks_of(parts)
    return (chunk for record in parts for chunk in chunks_of([record]))


def _hold_out_tail(chunks: Iterator[Chunk], kept: int, tail: int) -> Iterator[tuple[bool, Chunk]]:
    """Hold out all after about `kept` characters, cutting between words."""
    for chunk in chunks:
        if tail and kept < len(chunk.text):
            cut = last_safe_cut(chunk.text, max(0, kept - min(200, tail // 4)), kept)
            if cut:
                yield False, Chunk(chunk.text[:cut], chunk.opens)
            yield True, Chunk(chunk.text[cut:], opens=True)
            yield from ((True, rest) for rest in chunks)
            return
        kept -= len(chunk.text)
        yield False, chunk
