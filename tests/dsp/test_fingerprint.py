"""Fingerprints join the copies of a recording, and nothing else."""

import itertools
import sqlite3
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.dsp.degradations import CHANGES, mp3
from mert_plugin.dsp.fingerprints import MOST_PER_KEY, Fingerprint, RecordingIndex, compare, fingerprint_of
from mert_plugin.dsp.synthesis import _TIMBRES, _note, synthesise

RATE_HZ = 24000
TIME = np.arange(5 * RATE_HZ) / RATE_HZ


@cache
def piece(seed, seconds):
    return synthesise(np.random.default_rng(seed), seconds)


def of(audio, rate_hz=RATE_HZ):
    return fingerprint_of([audio.astype(np.float32)], rate_hz)


@cache
def song():
    """A minute in which nothing repeats."""
    return np.concatenate([piece(seed, 4) for seed in range(100, 115)])


def excerpt(start_s, end_s):
    return song()[round(start_s * RATE_HZ) : round(end_s * RATE_HZ)]


@cache
def library():
    return [of(song()), *(of(piece(seed, 3)) for seed in range(60))]


def found_in(prints, audio):
    return RecordingIndex.in_memory(prints).find([of(audio)])[0]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_a_copy(change):
    assert compare(of(excerpt(0, 8)), of(CHANGES[change](excerpt(0, 8), RATE_HZ))).is_copy


@pytest.mark.parametrize("rate_hz", [8000, 16000, 44100])
def test_a_copy_at_another_sample_rate_is_a_copy(rate_hz):
    assert compare(of(excerpt(0, 8)), of(soxr.resample(excerpt(0, 8), RATE_HZ, rate_hz), rate_hz)).is_copy


def test_a_quiet_and_trimmed_mp3_is_found_with_its_offset():
    [(position, match)] = found_in(library(), mp3(excerpt(9.377, 58) / 4, RATE_HZ))
    assert (position, match.is_copy) == (0, True)
    assert match.offset_seconds == pytest.approx(-9.377, abs=0.03)


@pytest.mark.parametrize("seconds", [8, 25])
def test_an_excerpt_is_found_in_its_track_but_is_no_copy(seconds):
    [(position, match)] = found_in(library(), mp3(excerpt(21.3, 21.3 + seconds), RATE_HZ))
    assert (position, match.is_copy) == (0, False)
    assert match.seconds == pytest.approx(seconds)


def test_a_track_finds_its_excerpts():
    excerpts = [of(excerpt(start, start + 8)) for start in (1.1, 30.2, 50.3)]
    assert sorted(position for position, _ in found_in(excerpts, song())) == [0, 1, 2]


def test_each_clip_of_three_seconds_is_found_by_its_mp3_and_by_no_other():
    found = RecordingIndex.in_memory(library()[1:]).find([of(mp3(piece(seed, 3), RATE_HZ)) for seed in range(60)])
    assert [[position for position, _ in matches] for matches in found] == [[seed] for seed in range(60)]


def test_different_pieces_do_not_match_even_when_compared_directly():
    assert not any(compare(*pair) for pair in itertools.combinations(library(), 2))


@pytest.mark.parametrize("start_s", [5, 10, 30])
def test_different_excerpts_of_a_track_do_not_match(start_s):
    assert compare(of(excerpt(0, 10)), of(excerpt(start_s, start_s + 10))) is None


def test_tracks_that_share_only_their_introduction_do_not_match():
    assert compare(of(excerpt(0, 20)), of(np.concatenate([excerpt(0, 8), excerpt(40, 52)]))) is None


@pytest.mark.parametrize(
    "audio",
    [
        *(TIME[:0], TIME[:1], 0 * TIME, 0 * TIME + 0.5),
        *(np.sin(2 * np.pi * hz * TIME) for hz in (55, 440, 3001)),
        np.sin(2 * np.pi * 440 * TIME) + np.sin(2 * np.pi * 554 * TIME),
        np.pad(np.sin(2 * np.pi * 200 * TIME) * np.exp(-20 * TIME), RATE_HZ),  # a drum stroke
        *(np.pad(_note(60, 3, timbre), RATE_HZ) for timbre in range(len(_TIMBRES))),
    ],
)
def test_silence_tones_and_single_notes_match_nothing(audio):
    assert of(audio).keys() == []
    assert compare(of(audio), of(audio / 2)) is None


@pytest.mark.parametrize("block_samples", [997, 65536])
def test_the_size_of_the_blocks_does_not_matter(block_samples):
    blocks = np.split(song(), range(block_samples, len(song()), block_samples))
    assert fingerprint_of(blocks, RATE_HZ).to_bytes() == library()[0].to_bytes()


def test_no_anchor_is_lost_or_doubled_where_chunks_meet():
    whole, middle = library()[0].anchors["frame"].astype(int), of(excerpt(24, 44)).anchors["frame"] + 1500
    assert whole[(whole > 1600) & (whole < 2600)].tolist() == middle[(middle > 1600) & (middle < 2600)].tolist()


def test_an_index_in_sqlite_loads_only_the_tracks_that_share_keys():
    database, loaded = sqlite3.connect(":memory:"), []
    database.execute("CREATE TABLE keys (key, track, PRIMARY KEY (key, track)) WITHOUT ROWID")
    rows = [(key, track) for track, fingerprint in enumerate(library()) for key in fingerprint.keys()]  # noqa: SIM118
    database.executemany("INSERT INTO keys VALUES (?, ?)", rows)

    def lookup(keys):
        query = "SELECT track FROM keys WHERE key = ? LIMIT ?"
        return [track for key in keys for (track,) in database.execute(query, (key, MOST_PER_KEY))]

    def load(track):
        loaded.append(track)
        return Fingerprint.from_bytes(library()[track].to_bytes())

    index = RecordingIndex(lambda queries: list(map(lookup, queries)), load)
    assert [track for track, _ in index.find([of(mp3(excerpt(3, 20), RATE_HZ))])[0]] == [0]
    assert loaded == [0]
    database.close()


def test_a_stored_fingerprint_of_version_1_still_finds_its_audio():
    stored = Fingerprint.from_bytes(Path(__file__).with_name("fingerprint_1.bin").read_bytes())
    assert compare(stored, of(excerpt(0, 8))).is_copy
    assert len(set(stored.keys()) & set(of(excerpt(0, 8)).keys())) > 0.9 * len(stored.keys())


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 200), st.binary(max_size=9), st.integers(0, 30))
def test_damaged_bytes_are_refused_or_can_be_compared(position, damage, removed):
    original = library()[1]
    data = original.to_bytes()
    try:
        damaged = Fingerprint.from_bytes(data[:position] + damage + data[position + removed :])
    except ValueError:
        return
    match = compare(damaged, original)
    assert match is None or 0 < match.seconds <= original.seconds + 1e-9
