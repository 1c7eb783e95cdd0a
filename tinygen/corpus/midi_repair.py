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
ALL_KEYS_UP = bytes(
    byte for channel in range(16) for pitch in range(128) for byte in (0, 0x80 + channel, pitch, 0)
)


def needs_repair(data: bytes, score: Any) -> bool:
    if PEDAL_MESSAGE.search(data) or any(track.pedals for track in score.tracks):
        return True
    ended: Any = symusic.Score.from_midi(b"".join(_with_all_keys_up(data)))
    return bool(ended.note_num() != score.note_num())


def repaired(data: bytes) -> bytes:
    """As one track, in which every note ends."""
    try:
        song = mido.MidiFile(file=io.BytesIO(data))
    except (OSError, EOFError, ValueError, LookupError, mido.KeySignatureError):
        return data  # it is the stricter of the two, and most of the piece is better than none
    kept: list[Timed] = []
    for track in song.tracks:
        by_key = defaultdict(list)
        ticks = [*accumulate(message.time for message in track)]
        for tick, message in zip(ticks, track, strict=True):
            if message.type in ("note_on", "note_off"):
                by_key[message.channel, message.note].append((tick, message))
            elif message.type in ("control_change", "set_tempo"):
                kept.append((tick, message))
        for messages in by_key.values():
            kept += _with_ends(messages, ticks[-1]) if _is_left_down(messages) else messages

    merged, now, out = mido.MidiTrack(), 0, io.BytesIO()
    for tick, message in sorted(kept, key=lambda timed: timed[0]):
        message.time, now = tick - now, tick
        merged.append(message)
    mido.MidiFile(ticks_per_beat=song.ticks_per_beat, tracks=[merged]).save(file=out)
    return out.getvalue()


def _with_all_keys_up(data: bytes) -> Iterator[bytes]:
    """The file's chunks, each track lengthened so that any note that is left down shows up."""
    start = 0
    while start + 8 <= len(data):
        kind, size = data[start : start + 4], int.from_bytes(data[start + 4 : start + 8])
        body = data[start + 8 : start + 8 + size]
        if kind == b"MTrk":
            body = body.removesuffix(b"\x2f\x00") + b"\x01\x00" + ALL_KEYS_UP  # its end is now text
        yield kind + len(body).to_bytes(4) + body
        start += 8 + size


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
