"""MIDI written and read with mido, message by message, and so independently of tinygen."""

import random
from pathlib import Path

import mido


def on(tick, pitch, velocity=82, channel=0):
    return tick, mido.Message("note_on", note=pitch, velocity=velocity, channel=channel)


def off(tick, pitch, channel=0):
    return tick, mido.Message("note_off", note=pitch, channel=channel)


def note(start, end, pitch, velocity=82, channel=0):
    return [on(start, pitch, velocity, channel), off(end, pitch, channel)]


def control(tick, number, value=0, channel=0):
    return tick, mido.Message("control_change", control=number, value=value, channel=channel)


def pedal(tick, value, channel=0):
    return control(tick, 64, value, channel)


def tempo(tick, microseconds):
    return tick, mido.MetaMessage("set_tempo", tempo=microseconds)


def write(path, *tracks, ticks_per_beat=500):
    """At the default tempo, a tick is a millisecond."""
    song = mido.MidiFile(ticks_per_beat=ticks_per_beat)
    for messages in tracks:
        track, now = song.add_track(), 0
        for tick, message in sorted(messages, key=lambda timed: timed[0]):
            track.append(message.copy(time=tick - now))
            now = tick
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    song.save(path)
    return Path(path)


def heard(path):
    """(start, end, pitch) in milliseconds, from a file in which each note ends before the next."""
    notes, sounding, now = [], {}, 0
    for message in mido.MidiFile(path):
        now += 1000 * message.time
        if message.type == "note_on" and message.velocity:
            assert message.note not in sounding
            sounding[message.note] = round(now)
        elif message.type in ("note_on", "note_off"):
            notes.append((sounding.pop(message.note), round(now), message.note))
    assert not sounding
    return sorted(notes)


def tune(seed, length=16):
    """A stroll along the scale of C."""
    choose, scale, degree, messages = random.Random(seed).choice, [60, 62, 64, 65, 67, 69], 0, []
    for beat in range(length):
        messages += note(250 * beat, 250 * (beat + 1), scale[degree])
        degree = (degree + choose([-1, 1, 2])) % len(scale)
    return messages


def write_tunes(folder, count=30, length=16):
    for seed in range(count):
        write(f"{folder}/{seed:02}.mid", tune(seed, length))
    return folder
