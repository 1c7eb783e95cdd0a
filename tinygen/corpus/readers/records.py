"""Reads a file as records: lines, a table's column, a field of JSON Lines, or a piece of music."""

from collections.abc import Callable, Iterator

from tinygen.config.schema import DataConfig
from tinygen.corpus.events import to_events
from tinygen.corpus.readers.json_lines import read_field
from tinygen.corpus.readers.tables import read_column
from tinygen.corpus.readers.text_files import read_lines
from tinygen.corpus.sources import SourceFile


def read_records(file: SourceFile, data: DataConfig, note: Callable[[str], None]) -> Iterator[str]:
    """One text a row. Blank ones are included, so that the caller can count them."""
    match file.format:
        case "csv":
            return read_column(file.path, data.encoding, data.field, note)
        case "jsonl":
            return read_field(file.path, data.encoding, data.field)
        case "midi":
            from tinygen.corpus.readers.midi import read_piece  # it needs the music extra

            return iter([to_events(read_piece(file.path).notes)])
        case "lines" | "text":
            return read_lines(file.path, data.encoding)
