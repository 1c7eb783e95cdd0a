"""MIDI files to notes and back. Importing this needs the `music` extra."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygen import phrases
from tinygen.corpus.events import Note
from tinygen.corpus.file_types import open_bytes
from tinygen.errors import TinygenError

try:
    import symusic

    from tinygen.corpus.readers.midi_repair import needs_repair, repaired
except ImportError:
    raise TinygenError(
        "MIDI needs tinygen's music extra. In tinygen's folder, run: pip install '.[music]' "
        "(or anywhere: pip install symusic mido)"
    ) from None

MAX_BYTES = 16_000_000
MAX_HOURS = 10
DEFAULT_TEMPO = 500_000  # microseconds a beat
SUSTAIN_PEDAL = 64
PEDAL_DOWN = 64  # and above


class UnusableMidiError(TinygenError):
    pass


class Piece(NamedTuple):
    notes: list[Note]
    drum_tracks: int  # left out


def read_piece(path: Path) -> Piece:
    """Every pitched track, as it sounds: with tempo changes and the sustain pedal applied."""
    score = _parse(path)
    tempo_map, notes = _tempo_map(score), list[Note]()
    for track in (track for track in score.tracks if not track.is_drum):
        played = track.notes.numpy()
        starts = played["time"].astype(np.int64)
        ends = _sustained(starts + played["duration"], track, score.end())
        start_ms, end_ms = (np.interp(ticks, *tempo_map).tolist() for ticks in (starts, ends))
        notes += map(Note, start_ms, end_ms, played["pitch"].tolist(), played["velocity"].tolist())
    drum_tracks = sum(track.is_drum for track in score.tracks)
    if not notes:
        raise _unusable(path, "has only drums" if drum_tracks else "has no notes")
    if score.start() < 0 or max(note.end for note in notes) > MAX_HOURS * 3_600_000:
        raise _unusable(path, f"lasts over {MAX_HOURS} hours, and so is probably damaged")
    return Piece(notes, drum_tracks)


def midi_bytes(notes: list[Note]) -> bytes:
    """One piano track, with a tick for each millisecond."""
    score: Any = symusic.Score(DEFAULT_TEMPO // 1000)  # its stubs lack these attributes
    track: Any = symusic.Track(name="Piano")
    for start, end, pitch, velocity in notes:
        track.notes.append(symusic.Note(round(start), round(end - start), pitch, velocity))
    score.tempos.append(symusic.Tempo(0, mspq=DEFAULT_TEMPO))
    score.tracks.append(track)
    return bytes(score.dumps_midi())


def _parse(path: Path) -> Any:
    try:
        with open_bytes(path) as file:
            data = file.read(MAX_BYTES + 1)
    except TinygenError:
        raise _unusable(path, "is a damaged gzip file") from None
    if len(data) > MAX_BYTES:
        raise _unusable(path, f"is over {phrases.size(MAX_BYTES)}")
    if not data.startswith(b"MThd"):
        raise _unusable(path, "is not a standard MIDI file")
    try:
        score: Any = symusic.Score.from_midi(data)
        if needs_repair(data, score):
            score = symusic.Score.from_midi(repaired(data))
    except (RuntimeError, ValueError) as error:
        reason = re.sub("^MiniMidi: |!?(: iostream error)?$", "", str(error))
        raise _unusable(path, f"cannot be read ({reason})") from None
    if score.tpq <= 0:
        raise _unusable(path, "cannot be read (a beat has no ticks)")
    return score


def _tempo_map(score: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Ticks, and the milliseconds at each. symusic's own seconds are only 32-bit floats."""
    changes = {0: DEFAULT_TEMPO} | {tempo.time: tempo.mspq for tempo in score.tempos}
    ticks = np.array([*sorted(changes), 2**32])
    spans = np.diff(ticks) * [changes[tick] / 1000 / score.tpq for tick in sorted(changes)]
    return ticks, np.append(0, spans.cumsum())


def _sustained(ends: NDArray[Any], track: Any, last_tick: int) -> NDArray[Any]:
    """A key that is let go under the pedal sounds until the pedal is, or the piece ends."""
    controls = track.controls.numpy()
    is_pedal = controls["number"] == SUSTAIN_PEDAL
    times, is_down = controls["time"][is_pedal], controls["value"][is_pedal] >= PEDAL_DOWN
    is_held = np.append(False, is_down)[times.searchsorted(ends)]  # by the last message before
    lifts = np.append(times[~is_down].astype(np.int64), max(last_tick, ends.max(initial=0)))
    return np.where(is_held, lifts[lifts.searchsorted(ends)], ends)


def _unusable(path: Path, reason: str) -> UnusableMidiError:
    return UnusableMidiError(f"{phrases.path(path)} {reason}")
