"""MIDI files to notes as they sound, and back.

Files in the wild bend the standard, mostly in messages that change no note. Those are stepped over
by their length and never decoded, so they cannot spoil a piece.
"""

import math
import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygen import formatting
from tinygen.errors import TinygenError, UnusableFileError
from tinygen.files import open_bytes
from tinygen.music.events import Note

MAX_BYTES = 16_000_000
MAX_HOURS = 10
DRUM_CHANNEL = 9
SUSTAIN_PEDAL, ALL_SOUND_OFF, RESET_CONTROLLERS = 64, 120, 121
ALL_NOTES_OFF = range(123, 128)  # a change of mode, from 124 up, implies it
PEDAL_DOWN = 64  # and above

DEFAULT_TEMPO = 500_000  # microseconds a beat
NOTE_OFF, NOTE_ON, CONTROL, PROGRAM, PRESSURE = 0x80, 0x90, 0xB0, 0xC0, 0xD0
SYSEX, ESCAPE, META = 0xF0, 0xF7, 0xFF
TRACK_NAME, PORT, END_OF_TRACK, TEMPO = 0x03, 0x21, 0x2F, 0x51
SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}
MAX_WRAPPER_BYTES = 1024  # a RIFF (.rmi) or MacBinary header may come first

Keystroke = tuple[int, int]  # the tick, and the velocity, which is 0 for a release
Press = tuple[int, int, int]  # the ticks at which a key goes down and up, and its velocity


class Piece(NamedTuple):
    notes: list[Note]
    drum_tracks: int  # left out


def read_piece(path: Path) -> Piece:
    """Every pitched track."""
    song = _read_song(path)
    drum_tracks = sum(
        any(channel == DRUM_CHANNEL for channel, _ in track.keys) for track in song.tracks
    )
    if not (played := list(_notes_in_ticks(song))):
        raise _unusable(path, "has only drums" if drum_tracks else "has no notes")
    starts, ends, pitches, velocities = zip(*played, strict=True)
    start_ms, end_ms = np.interp([starts, ends], *_tempo_map(song)).tolist()
    if max(end_ms) > MAX_HOURS * 3_600_000:
        raise _unusable(path, f"lasts over {MAX_HOURS} hours, and so is probably damaged")
    return Piece(list(map(Note, start_ms, end_ms, pitches, velocities)), drum_tracks)


def midi_bytes(notes: list[Note]) -> bytes:
    """One piano track, with a tick for each millisecond."""
    messages = sorted(  # so at one instant, notes end before others begin
        message
        for start, end, pitch, velocity in notes
        for message in ((round(start), NOTE_ON, pitch, velocity), (round(end), NOTE_OFF, pitch, 0))
    )
    track = bytearray([0, META, TRACK_NAME, 5, *b"Piano", 0, PROGRAM, 0])
    track += bytes([0, META, TEMPO, 3]) + DEFAULT_TEMPO.to_bytes(3)
    now = 0
    for tick, *message in messages:
        track += _number_bytes(tick - now) + bytes(message)
        now = tick
    track += bytes([0, META, END_OF_TRACK, 0])
    header = struct.pack(">4sIHHH", b"MThd", 6, 1, 1, DEFAULT_TEMPO // 1000)
    return header + struct.pack(">4sI", b"MTrk", len(track)) + track


def _number_bytes(number: int) -> bytes:
    more = (0x80 | number >> shift & 0x7F for shift in (21, 14, 7) if number >> shift)
    return bytes([*more, number & 0x7F])


def _unusable(path: Path, reason: str) -> UnusableFileError:
    return UnusableFileError(f"{formatting.path(path)} {reason}")


# From bytes to messages


@dataclass
class _Track:
    keys: dict[tuple[int, int], list[Keystroke]]  # by channel and pitch
    controls: list[tuple[int, int, int, int]]  # tick, channel, controller, value
    tempos: dict[int, int]  # by tick
    port: int = 0  # each has its own sixteen channels
    end: int = 0


class _Song(NamedTuple):
    """Ticks count from the start of the song."""

    tracks: list[_Track]
    ticks_per_beat: float
    tempos: dict[int, int]


def _read_song(path: Path) -> _Song:
    try:
        with open_bytes(path) as file:
            data = file.read(MAX_BYTES + 1)
    except TinygenError:
        raise _unusable(path, "is a damaged gzip file") from None
    if len(data) > MAX_BYTES:
        raise _unusable(path, f"is over {formatting.size(MAX_BYTES)}")
    if (start := data.find(b"MThd", 0, MAX_WRAPPER_BYTES)) < 0:
        raise _unusable(path, "is not a standard MIDI file")
    try:
        return _parse(data[start:])
    except ValueError as error:
        raise _unusable(path, f"cannot be read ({error})") from None


def _parse(data: bytes) -> _Song:
    """Raises ValueError, with the reason, for a file that could give only some of its notes."""
    tracks: list[_Track] = []
    try:
        layout, track_count, division = struct.unpack_from(">HHh", data, 8)
        for body in _track_chunks(data):
            # The tracks of a type 2 file play one after another.
            tracks.append(_parse_track(body, tracks[-1].end if layout == 2 and tracks else 0))
    except (IndexError, struct.error):
        raise ValueError("it is cut short") from None
    if len(tracks) < track_count:
        raise ValueError("it is cut short")

    tempos = {tick: tempo for track in tracks for tick, tempo in track.tempos.items()}
    ticks_per_beat = float(division)
    if division < 0:  # SMPTE time: frames a second, negated, and ticks a frame. Tempo has no say.
        frames, ticks = -(division >> 8), division & 0xFF
        ticks_per_beat = (29.97 if frames == 29 else frames) * ticks * DEFAULT_TEMPO / 1e6
        tempos = {}
    if not ticks_per_beat:
        raise ValueError("a beat has no ticks")
    return _Song(tracks, ticks_per_beat, {0: DEFAULT_TEMPO} | tempos)


def _track_chunks(data: bytes) -> Iterator[bytes]:
    """Other makers' chunks, and padding, are passed over."""
    start = 0
    while start + 8 <= len(data):
        kind, length = struct.unpack_from(">4sI", data, start)
        start += 8 + length
        if kind == b"MTrk":
            body = data[start - length : start]
            if start > len(data) and not body.endswith(bytes([META, END_OF_TRACK, 0])):
                raise ValueError("it is cut short")
            yield body


def _parse_track(data: bytes, tick: int) -> _Track:
    track, at, running_status = _Track(defaultdict(list), [], {}), 0, 0
    while at < len(data):
        delta, at = _read_number(data, at)
        tick += delta
        if (status := data[at]) & 0x80:
            at += 1
        elif not (status := running_status):
            raise ValueError("a message has no status byte")

        if status < SYSEX:
            running_status, kind, channel = status, status & 0xF0, status & 0x0F
            if kind in (NOTE_ON, NOTE_OFF):
                if (pitch := data[at]) > 127:
                    raise ValueError(f"a note has the pitch {pitch}")
                velocity = min(data[at + 1], 127) if kind == NOTE_ON else 0
                track.keys[channel, pitch].append((tick, velocity))
            elif kind == CONTROL:
                track.controls.append((tick, channel, data[at], data[at + 1]))
            at += 1 if kind in (PROGRAM, PRESSURE) else 2
        elif status == META:
            kind = data[at]
            if kind == END_OF_TRACK:
                break
            length, at = _read_number(data, at + 1)
            if kind == TEMPO and length == 3:
                track.tempos[tick] = int.from_bytes(data[at : at + 3])
            elif kind == PORT and length == 1 and not track.keys:
                track.port = data[at]
            at += length
        elif status in (SYSEX, ESCAPE):
            length, at = _read_number(data, at)
            at += length
            running_status = 0  # a meta message should end it too, but many writers forget
        else:
            at += SYSTEM_DATA_BYTES.get(status, 0)
    if at > len(data):
        raise ValueError("it is cut short")
    track.end = tick
    return track


def _read_number(data: bytes, at: int) -> tuple[int, int]:
    """A number and where it ends. It has seven bits a byte, and the eighth says more follow."""
    if data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for end in range(at, at + 4):
        number = number << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return number, end + 1
    raise ValueError("a number is over four bytes long")


# From messages to notes


@dataclass
class _Channel:
    """The ticks at which controllers change how long notes last. They may come from any track."""

    pedal: list[int] = field(default_factory=list)  # down, up, down and so on
    releases: list[int] = field(default_factory=list)  # of every key
    silences: list[int] = field(default_factory=list)  # which even the pedal does not outlast

    def control(self, tick: int, controller: int, value: int) -> None:
        if controller in (SUSTAIN_PEDAL, RESET_CONTROLLERS):
            is_down = controller == SUSTAIN_PEDAL and value >= PEDAL_DOWN
            if is_down != len(self.pedal) % 2:
                self.pedal.append(tick)
        elif controller in ALL_NOTES_OFF:
            self.releases.append(tick)
        elif controller == ALL_SOUND_OFF:
            self.silences.append(tick)

    def sounds_until(self, start: int, end: int, last_tick: int) -> int:
        """A key that is let go under the pedal sounds until the pedal is, or the piece ends."""
        end = _first_between(self.releases, start, end)
        if (moves := bisect_left(self.pedal, end)) % 2:
            end = self.pedal[moves] if moves < len(self.pedal) else max(end, last_tick)
        return _first_between(self.silences, start, end)


def _first_between(ticks: list[int], start: int, end: int) -> int:
    """The first of the ticks after `start`, or `end` if that is sooner."""
    return min(ticks[bisect_right(ticks, start)], end) if ticks and ticks[-1] > start else end


def _notes_in_ticks(song: _Song) -> Iterator[tuple[int, int, int, int]]:
    controls = [(track.port, *control) for track in song.tracks for control in track.controls]
    channels = defaultdict[tuple[int, int], _Channel](_Channel)
    for port, tick, channel, controller, value in sorted(controls, key=lambda each: each[1]):
        channels[port, channel].control(tick, controller, value)

    keys = [
        (channels[track.port, channel], pitch, _presses(strokes, track.end))
        for track in song.tracks
        for (channel, pitch), strokes in track.keys.items()
        if channel != DRUM_CHANNEL
    ]
    # A track's own end may come long after its music.
    ends = [end for _, _, presses in keys for _, end, _ in presses]
    last_tick = max([*ends, *(control[1] for control in controls), *song.tempos])
    for controllers, pitch, presses in keys:
        for start, end, velocity in presses:
            yield start, controllers.sounds_until(start, end, last_tick), pitch, velocity


def _presses(strokes: list[Keystroke], track_end: int) -> list[Press]:
    """Of one key. Each release ends the oldest strike, as long as that leaves none over."""
    presses, down = [], deque[Keystroke]()
    for tick, velocity in strokes:
        if velocity:
            down.append((tick, velocity))
        elif down:
            start, struck_with = down.popleft()
            presses.append((start, tick, struck_with))
    return list(_presses_with_missing_ends(strokes, track_end)) if down else presses


def _presses_with_missing_ends(strokes: list[Keystroke], track_end: int) -> Iterator[Press]:
    """Each strike lasts until the key is next released or struck, so later notes stay in step."""
    strikes = [(tick, velocity) for tick, velocity in strokes if velocity]
    strike_ticks = [*(tick for tick, _ in strikes), math.inf]
    releases = [*(tick for tick, velocity in strokes if not velocity), math.inf]
    for tick, velocity in strikes:
        later = bisect_right(releases, tick)
        end, next_strike = releases[later], strike_ticks[bisect_right(strike_ticks, tick)]
        if end > next_strike or end == math.inf:  # this is the one with no end of its own
            is_grace_note = releases[later - 1] == tick  # whose end was written before its start
            end = tick if is_grace_note else min(next_strike, track_end)
        yield tick, int(end), velocity


def _tempo_map(song: _Song) -> tuple[list[int], NDArray[np.float64]]:
    """Ticks, and the milliseconds at each."""
    changes = sorted(song.tempos)
    ticks = [*changes, 2**53]  # later than any file of MAX_BYTES can reach
    spans = np.diff(ticks) * [song.tempos[tick] / 1000 / song.ticks_per_beat for tick in changes]
    return ticks, np.append(0, spans.cumsum())
