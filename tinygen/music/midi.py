"""MIDI files to notes and back. Importing this needs the `music` extra."""

import io
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygen import formatting
from tinygen.errors import TinygenError, UnusableFileError
from tinygen.files import open_bytes
from tinygen.music.events import Note

try:
    import mido  # type: ignore[import-untyped]
    import symusic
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
Timed = tuple[int, Any]  # a tick, and a mido message

PEDAL_MESSAGE = re.compile(rb"[\xb0-\xbf]\x40")
KEY_SIGNATURE, TWO_BYTES_OF_TEXT = b"\xff\x59\x02", b"\xff\x01\x02"
ALL_KEYS_UP = bytes(
    byte for channel in range(16) for pitch in range(128) for byte in (0, 0x80 + channel, pitch, 0)
)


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
        raise _unusable(path, f"is over {formatting.size(MAX_BYTES)}")
    if not data.startswith(b"MThd"):
        raise _unusable(path, "is not a standard MIDI file")
    try:
        score: Any = symusic.Score.from_midi(data)
        if _needs_repair(data, score):
            score = symusic.Score.from_midi(_repaired(data))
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


def _unusable(path: Path, reason: str) -> UnusableFileError:
    return UnusableFileError(f"{formatting.path(path)} {reason}")


def _needs_repair(data: bytes, score: Any) -> bool:
    """symusic misreads two kinds of file. mido sees each message, but is eighty times slower.

    A pedal acts on its whole channel, and often has a track of its own, whereas symusic reads each
    track apart. A missing note-off, which notation programs leave after a grace note, makes it
    give each later note of that pitch the end of the next, and drop the last.
    """
    if PEDAL_MESSAGE.search(data) or any(track.pedals for track in score.tracks):
        return True
    ended: Any = symusic.Score.from_midi(b"".join(_with_all_keys_up(data)))
    return bool(ended.note_num() != score.note_num())


def _repaired(data: bytes) -> bytes:
    """With one track for each port's sixteen channels, in which every note ends."""
    song, by_port = _read(data), defaultdict[int, list[Timed]](list)
    for track in song.tracks:
        port = next((message.port for message in track if message.type == "midi_port"), 0)
        by_port[port] += _needed(track)

    song.type, song.tracks, out = 1, [], io.BytesIO()
    for messages in by_port.values():
        track, now = song.add_track(), 0
        for tick, message in sorted(messages, key=lambda timed: timed[0]):
            message.time, now = tick - now, tick
            track.append(message)
    song.save(file=out)
    return out.getvalue()


def _read(data: bytes) -> Any:
    """mido refuses other makers' chunks and impossible key signatures, which are common enough."""
    plain = b"".join(_chunk(kind, body) for kind, body in _chunks(data) if kind[:2] == b"MT")
    try:
        try:
            return mido.MidiFile(file=io.BytesIO(plain))
        except mido.KeySignatureError:
            return mido.MidiFile(file=io.BytesIO(plain.replace(KEY_SIGNATURE, TWO_BYTES_OF_TEXT)))
    except (OSError, EOFError, LookupError, mido.KeySignatureError) as error:
        raise ValueError(str(error) or "it is cut short") from None


def _needed(track: Any) -> Iterator[Timed]:
    by_key, ticks = defaultdict(list), [*accumulate(message.time for message in track)]
    for tick, message in zip(ticks, track, strict=True):
        if message.type in ("note_on", "note_off"):
            by_key[message.channel, message.note].append((tick, message))
        elif message.type in ("control_change", "set_tempo"):
            yield tick, message
    for messages in by_key.values():
        yield from _with_ends(messages, ticks[-1]) if _is_left_down(messages) else messages


def _with_all_keys_up(data: bytes) -> Iterator[bytes]:
    """Each track lengthened, so that any note that is left down shows up."""
    for kind, body in _chunks(data):
        if kind == b"MTrk":
            body = body.removesuffix(b"\x2f\x00") + b"\x01\x00" + ALL_KEYS_UP  # its end is now text
        yield _chunk(kind, body)


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start + 8 <= len(data):
        end = start + 8 + int.from_bytes(data[start + 4 : start + 8])
        yield data[start : start + 4], data[start + 8 : end]
        start = end


def _chunk(kind: bytes, body: bytes) -> bytes:
    return kind + len(body).to_bytes(4) + body


def _is_strike(message: Any) -> bool:
    return bool(message.type == "note_on" and message.velocity)


def _is_left_down(messages: list[Timed]) -> bool:
    down = 0
    for _, message in messages:
        down = down + 1 if _is_strike(message) else max(0, down - 1)
    return down > 0


def _with_ends(messages: list[Timed], last_tick: int) -> Iterator[Timed]:
    """One key's strikes, each lasting until the key is next released or struck."""
    strikes = [(tick, message) for tick, message in messages if _is_strike(message)]
    strike_ticks = [*(tick for tick, _ in strikes), math.inf]
    releases = [*(tick for tick, message in messages if not _is_strike(message)), math.inf]
    for tick, strike in strikes:
        later = bisect_right(releases, tick)
        end, next_strike = releases[later], strike_ticks[bisect_right(strike_ticks, tick)]
        if end > next_strike or end == math.inf:  # this is the one with no end of its own
            is_grace_note = releases[later - 1] == tick  # whose end was written before its start
            end = tick if is_grace_note else min(next_strike, last_tick)
        yield tick, strike
        yield int(end), strike.copy(velocity=0)
