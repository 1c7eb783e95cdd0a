"""Rewrites the two kinds of MIDI file that symusic would misread. mido sees each message, but is
eighty times slower, so only these files go through it.

    a pedal          acts on its whole channel, and often has a track of its own, whereas symusic
                     reads each track apart
    a missing end    makes symusic give each later note of that pitch the end of the next, and drop
                     the last; notation programs leave one after a grace note
"""

import io
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import mido  # type: ignore[import-untyped]
import symusic

Timed = tuple[int, Any]  # a tick, and a mido message

PEDAL_MESSAGE = re.compile(rb"[\xb0-\xbf]\x40")
KEY_SIGNATURE, TWO_BYTES_OF_TEXT = b"\xff\x59\x02", b"\xff\x01\x02"
ALL_KEYS_UP = bytes(
    byte for channel in range(16) for pitch in range(128) for byte in (0, 0x80 + channel, pitch, 0)
)


def needs_repair(data: bytes, score: Any) -> bool:
    if PEDAL_MESSAGE.search(data) or any(track.pedals for track in score.tracks):
        return True
    ended: Any = symusic.Score.from_midi(b"".join(_with_all_keys_up(data)))
    return bool(ended.note_num() != score.note_num())


def repaired(data: bytes) -> bytes:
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
