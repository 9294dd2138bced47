import itertools

import mir_eval
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.dsp.chords import are_chords, chord_names, is_chord, transposed_chord
from mert_plugin.dsp.music import Segment, as_segments, smoothed

ROOTS = st.builds(str.__add__, st.sampled_from("ABCDEFG"), st.sampled_from(["", "#", "b", "bb"]))
QUALITIES = st.sampled_from(["", ":maj", ":min", ":7", ":min7", ":(1,3,5)", ":maj(9)", ":sus4(b7)", ":9", ":dim"])
CHORDS = st.builds("{}{}{}".format, ROOTS, QUALITIES, st.sampled_from(["", "/5", "/b7"]))
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def sound(label):
    root, notes, bass = mir_eval.chord.encode(label, reduce_extended_chords=True)
    return root, notes.tolist(), bass


@pytest.mark.parametrize(
    "labels",
    [
        ("C#:maj", "Db:maj", "Db", "C♯", "Db:(1,3,5)", "C#M"),
        ("A:min", "Am", "Amin"),
        ("Bb:min7/b3", "Bbm7/Db", "A#m7/C#"),
        ("N", "N.C.", "NC"),
        ("C#7b9", "Db7(b9)", "Db:7(b9)"),
        ("G7sus", "G7sus4", "G:sus4(b7)"),
        ("Gsus", "Gsus4", "G:sus4"),
        ("Gsus2", "G:(1,2,5)"),
        ("D-7", "Dm7", "D:min7"),
        ("Bm7b5", "Bø", "B:hdim7"),
        ("E7#5#9", "E7(#5,#9)", "E:(1,3,#5,b7,#9)"),
        ("F6/9", "F:maj6(9)"),
        ("Fadd2", "Fadd9", "F:maj(9)"),
        ("EbΔ", "EbM7", "D#:maj7"),
        ("Amadd9/E", "A:min(9)/5"),
    ],
)
def test_spellings_of_one_chord_get_one_name(labels):
    assert len(set(chord_names(labels).values())) == 1


def test_letter_case_tells_chords_apart():
    assert chord_names(["CM7", "Cm7"]) == {"CM7": "C:maj7", "Cm7": "C:min7"}


@seeded
@given(st.lists(CHORDS, min_size=2, max_size=8))
def test_names_are_equal_only_where_mir_eval_hears_the_same(labels):
    names = chord_names(labels)
    for one, other in itertools.combinations(labels, 2):
        assert (names[one] == names[other]) == (sound(one) == sound(other))


@seeded
@given(CHORDS, st.integers(-12, 12))
def test_transposition_moves_only_the_root(label, semitones):
    root, *rest = sound(label)
    assert sound(transposed_chord(chord_names([label])[label], semitones)) == ((root + semitones) % 12, *rest)


@seeded
@given(st.text("ABCGNXbm#:/(),*1379. ", max_size=8))
def test_any_label_is_named_and_only_chords_are_changed(label):
    assert is_chord(label) or chord_names([label]) == {label: label}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["C:maj", "A:min", "N", "X"], True),
        (["C", "G", "Am", "F", "typo"], True),
        (["A7", "D7", "E7"], True),
        (["C", "F", "G"], True),
        (["A", "B", "N"], True),
        (["A", "B", "C", "A1", "B7"], False),
        (["Intro", "Bridge", "Chorus", "End", "Ab"], False),
        (["I", "IV", "V7"], False),
    ],
)
def test_sections_are_not_taken_for_chords(labels, expected):
    assert are_chords(labels) == expected


@seeded
@given(st.integers(0, 1000))
def test_smoothing_finds_the_best_of_all_paths(seed):
    probabilities = np.random.default_rng(seed).dirichlet([0.5] * 3, 5)

    def total(path):
        return np.log(probabilities.clip(1e-4))[range(5), path].sum() - np.count_nonzero(np.diff(path))

    assert total(smoothed(probabilities, 5)) == pytest.approx(max(map(total, itertools.product(range(3), repeat=5))))


def test_segments_cover_the_track_and_change_between_steps():
    segments = as_segments(np.array([1, 1, 0, 0]), ["a", "b"], np.array([0.0, 1, 2, 3]), 3.7)
    assert segments == [Segment(0, 1.5, "b"), Segment(1.5, 3.7, "a")]
