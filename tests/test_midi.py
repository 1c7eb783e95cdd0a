"""From MIDI to events and back."""

import gzip
import random
from collections import Counter
from pathlib import Path

import mido
import pytest
from helpers import INPUTS
from hypothesis import given
from hypothesis import strategies as st
from midi_files import control, heard, note, off, on, pedal, tempo, tune, write

from tinygen.errors import UnusableFileError
from tinygen.music import midi
from tinygen.music.events import EVENTS, Note, in_any_key, to_events, to_notes, transposed
from tinygen.music.midi import midi_bytes, read_piece


def events_of(*tracks, **options):
    return to_events(read_piece(write("in.mid", *tracks, **options)).notes)


def round_trip(*tracks, **options):
    Path("out.mid").write_bytes(midi_bytes(to_notes(events_of(*tracks, **options)).notes))
    return heard("out.mid")


def test_the_vocabulary():
    kinds = Counter(kind for kind, _ in EVENTS.values())
    assert kinds == {"on": 128, "off": 128, "wait": 100, "vel": 32}


def test_tracks_are_merged_and_a_velocity_is_stated_when_it_changes():
    melody, bass = note(0, 500, 64) + note(500, 600, 64, 127), note(0, 600, 36, channel=1)
    expected = "vel82 on36 on64 wait500 off64 vel126 on64 wait100 off36 off64"
    assert events_of(melody, bass) == expected


def test_a_note_on_of_velocity_0_ends_a_note():
    assert round_trip([on(0, 60), on(100, 60, 0), on(100, 62, 1), on(300, 62, 0)]) == [
        (0, 100, 60),
        (100, 300, 62),
    ]


def test_tempo_changes_apply_to_every_track_even_within_a_note():
    conductor = [tempo(100, 1_000_000), tempo(200, 250_000)]
    assert round_trip(conductor, note(0, 150, 60) + note(200, 400, 62)) == [
        (0, 200, 60),
        (300, 400, 62),
    ]


def test_long_rests_and_leading_silence():
    assert events_of(note(2340, 2350, 60)) == "wait1000 wait1000 wait340 vel82 on60 wait10 off60"
    assert round_trip(note(0, 10, 60) + note(95_000, 95_010, 60))[1] == (95_000, 95_010, 60)


def test_nothing_drifts_over_an_hour_of_awkward_times():
    draw = random.Random(0).randrange
    conductor = [tempo(1500 * bar, draw(400_000, 700_000)) for bar in range(1000)]
    melody = [m for beat in range(4000) for m in note(777 * beat, 777 * beat + 99, 50 + beat % 9)]
    after = round_trip(conductor, melody, ticks_per_beat=384)
    before = heard("in.mid")
    assert before[-1][0] > 3_600_000
    gaps = [
        abs(a - b) for pair in zip(before, after, strict=True) for a, b in zip(*pair, strict=True)
    ]
    assert max(gaps) <= 5


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        ([note(0, 300, 60) + note(100, 500, 60)], [(0, 100), (100, 500)]),
        ([note(0, 900, 60), note(100, 200, 60, channel=1)], [(0, 100), (100, 900)]),
        ([note(0, 200, 60), note(2, 400, 60, channel=1)], [(0, 400)]),
        ([[on(0, 60), on(100, 60), off(100, 60), off(300, 60)]], [(0, 100), (100, 300)]),
        ([note(50, 50, 60)], [(50, 60)]),
    ],
    ids=["overlap", "within", "unison", "struck before released", "no length"],
)
def test_notes_of_one_pitch(tracks, expected):
    assert [played[:2] for played in round_trip(*tracks)] == expected


def test_a_unison_is_as_loud_as_its_loudest_voice():
    assert events_of(note(0, 10, 60, 100), note(0, 20, 60, 30)).startswith("vel102 on60 wait20")


@pytest.mark.parametrize(
    ("fault", "first"),
    [
        ([off(0, 60), on(0, 60)], [(0, 10, 60)]),
        ([on(0, 60)], [(0, 500, 60)]),
        ([on(0, 60), on(100, 60), off(200, 60)], [(0, 100, 60), (100, 200, 60)]),
    ],
    ids=["a grace note's end comes first", "no end", "two starts and one end"],
)
def test_a_missing_end_leaves_later_notes_as_they_are(fault, first):
    later = note(500, 600, 60) + note(600, 700, 60) + note(900, 950, 60)
    assert round_trip(fault + later) == [*first, (500, 600, 60), (600, 700, 60), (900, 950, 60)]


def test_a_note_that_never_ends_lasts_to_the_end_of_its_track():
    assert round_trip([on(0, 40), *note(100, 300, 60)]) == [(0, 300, 40), (100, 300, 60)]


PEDALLING = [pedal(50, 127), pedal(150, 70), pedal(400, 63), pedal(700, 127)]
PLAYING = [
    *note(0, 40, 59),  # over before the pedal
    *note(0, 100, 60),  # caught by it
    *note(200, 250, 60),  # struck again under it
    *note(200, 500, 64),  # held past it
    *note(750, 800, 65),  # under a pedal that is never lifted
    *note(900, 1000, 67),
]
NEW_SOUND = [(120, mido.Message("program_change", program=5))]


@pytest.mark.parametrize(
    "tracks",
    [[PEDALLING + PLAYING], [PLAYING, PEDALLING], [PEDALLING + PLAYING + NEW_SOUND]],
    ids=["in one track", "in a track of its own", "across a change of instrument"],
)
def test_the_sustain_pedal_holds_the_notes_of_its_channel(tracks):
    assert round_trip(*tracks, note(60, 70, 30, channel=1), [tempo(0, 500_000)]) == [
        (0, 40, 59),
        (0, 200, 60),
        (60, 70, 30),
        (200, 400, 60),
        (200, 500, 64),
        (750, 1000, 65),
        (900, 1000, 67),
    ]


def test_a_pedal_stays_on_its_own_port():
    first, second = ([(0, mido.MetaMessage("midi_port", port=port))] for port in (0, 1))
    tracks = (first + note(0, 60, 60), first + PEDALLING, second + note(0, 60, 30))
    assert round_trip(*tracks) == [(0, 60, 30), (0, 400, 60)]


def test_a_pedal_survives_an_impossible_key_signature_and_another_makers_chunk():
    key = [(0, mido.MetaMessage("key_signature", key="C"))]
    data = write("a.mid", key + PLAYING, PEDALLING).read_bytes()
    odd = data.replace(b"\xff\x59\x02\x00\x00", b"\xff\x59\x02\x00\xff")
    assert odd != data
    Path("b.mid").write_bytes(odd[:14] + b"XFIH\0\0\0\2ab" + odd[14:])
    assert read_piece(Path("b.mid")) == read_piece(Path("a.mid"))


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        ([pedal(0, 127), control(150, 121)], [150, 400, 600]),
        ([control(250, 123)], [100, 250, 600]),
        ([control(250, 127)], [100, 250, 600]),
        ([pedal(0, 127), control(250, 123), pedal(300, 0)], [300, 300, 600]),
        ([pedal(0, 127), control(250, 120), pedal(700, 0)], [250, 250, 700]),
        ([control(0, 123), control(200, 120), control(250, 123, channel=1)], [100, 400, 600]),
    ],
    ids=["reset", "notes off", "mode", "notes off under the pedal", "sound off", "not these notes"],
)
def test_controllers_that_end_the_pedal_or_the_notes(controls, ends):
    playing = note(0, 100, 60) + note(200, 400, 62) + note(500, 600, 64)
    assert [end for _, end, _ in round_trip(playing, controls)] == ends


def test_all_notes_off_may_be_a_notes_only_end():
    playing = [on(0, 60), control(100, 123), *note(500, 600, 60)]
    assert round_trip(playing) == [(0, 100, 60), (500, 600, 60)]


@pytest.mark.parametrize("variant", ["riff", "loud-controller", "pedal-bad-timesig", "type2"])
def test_other_spellings_of_a_scale(variant):
    scale = read_piece(INPUTS / "scale.mid")
    assert (len(scale.notes), round(max(played.end for played in scale.notes))) == (8, 4000)
    assert to_events(read_piece(INPUTS / f"scale-{variant}.mid").notes) == to_events(scale.notes)


def from_hex(track, header="0000 0001 01f4"):
    """The times of the notes of one track. By default, a tick is a millisecond."""
    body = bytes.fromhex(track)
    start = b"MThd\0\0\0\6" + bytes.fromhex(header) + b"MTrk" + len(body).to_bytes(4)
    Path("a.mid").write_bytes(start + body)
    return [(round(start), round(end)) for start, end, *_ in read_piece(Path("a.mid")).notes]


@pytest.mark.parametrize(
    "message",
    ["ff6002 0102", "ff5802 0402", "ff5100", "f702 903e", "f002 7ef7", "f20102", "f8", "d040"],
    ids=["unknown", "metre", "empty tempo", "escape", "sysex", "position", "clock", "pressure"],
)
def test_a_message_that_changes_no_note_still_takes_its_time(message):
    assert from_hex(f"00 903c50  32 {message}  32 803c00  00 ff2f00") == [(0, 100)]


def test_running_status_outlasts_a_meta_message_but_not_a_system_one():
    assert from_hex("00 903c50  32 3c00  00 ff0100  00 3e50  32 3e00") == [(0, 50), (50, 100)]
    with pytest.raises(UnusableFileError, match=r"status\.mid cannot be read .*no status byte"):
        read_piece(INPUTS / "scale-running-status.mid")


def test_time_in_smpte_frames_ignores_the_tempo():
    at_25_frames_of_20_ticks = "0000 0001 e714"
    assert from_hex("00 ff5103 010000  00 903c50  32 3c00", at_25_frames_of_20_ticks) == [(0, 100)]


def test_a_file_that_is_cut_short_never_gives_some_of_its_notes():
    whole = write("a.mid", tune(0, 4), tune(1, 4)).read_bytes()
    for length in range(4, len(whole)):
        Path("a.mid").write_bytes(whole[:length])
        with pytest.raises(UnusableFileError, match="cut short"):
            read_piece(Path("a.mid"))


def test_drums_are_left_out_and_counted():
    piece = read_piece(write("a.mid", note(0, 100, 60), note(0, 100, 36, channel=9)))
    assert piece == ([Note(0, 100, 60, 82)], 1)


def test_a_gzipped_or_padded_file_reads_the_same():
    data = write("a.mid", tune(0)).read_bytes()
    Path("b.mid.gz").write_bytes(gzip.compress(data))
    Path("c.mid").write_bytes(data + bytes(100))
    assert read_piece(Path("a.mid")) == read_piece(Path("b.mid.gz")) == read_piece(Path("c.mid"))


@pytest.mark.parametrize(
    ("tracks", "reason"),
    [
        ([note(0, 9, 36, channel=9)], "only drums"),
        ([[]], "no notes"),
        ([note(0, 2**27, 60)], "hours"),
    ],
)
def test_a_piece_of_no_use_is_refused(tracks, reason):
    with pytest.raises(UnusableFileError, match=reason):
        read_piece(write("a.mid", *tracks))


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(midi, "MAX_BYTES", 50)
    with pytest.raises(UnusableFileError, match="over 50 bytes"):
        read_piece(write("a.mid", tune(0)))


def test_damage_gives_a_piece_or_a_refusal_and_never_a_crash():
    whole = write("a.mid", [tempo(0, 400_000)], PEDALLING + PLAYING, tune(0, 4)).read_bytes()
    draw, outcomes = random.Random(0).randrange, Counter()
    for _ in range(1000):
        data = bytearray(whole[: len(whole) if draw(4) else draw(1, len(whole))])
        for _ in range(draw(3)):
            data[draw(len(data))] = draw(256)
        Path("a.mid").write_bytes(data)
        try:
            outcomes[to_notes(to_events(read_piece(Path("a.mid")).notes)).skipped] += 1
        except UnusableFileError:
            outcomes["refused"] += 1
    assert outcomes.keys() == {0, "refused"}


def test_impossible_events_are_skipped_and_counted_and_open_notes_are_closed():
    notes, skipped = to_notes("off60 on61 off61 on62 wait100 vel10 on62 off70 wait200 on64")
    assert notes == [Note(0, 100, 62, 66), Note(100, 300, 62, 10), Note(300, 800, 64, 10)]
    assert skipped == 3


@given(st.lists(st.sampled_from(["on60", "on61", "off60", "off61", "wait10", "vel2"]), max_size=30))
def test_any_events_make_a_sound_file(words):
    notes = to_notes(" ".join(words)).notes
    Path("a.mid").write_bytes(midi_bytes(notes))
    assert heard("a.mid") == [played[:3] for played in notes]
    assert to_notes(to_events(notes)) == (notes, 0)


def test_transposing():
    events = "vel82 on60 wait60 off60"
    assert transposed(events, -2) == "vel82 on58 wait60 off58"
    assert transposed(events, 68) is transposed(events, -61) is None
    assert in_any_key(events) == in_any_key(transposed(events, 5))
