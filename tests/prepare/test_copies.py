"""No recording is in both splits: copies, excerpts, groups and excluded suites."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import soxr

from mert_plugin.core.files import file_digest
from mert_plugin.data.catalog import open_catalog
from mert_plugin.dsp import fingerprints
from mert_plugin.dsp.fingerprints import fingerprint_of
from mert_plugin.prepare import pipeline
from tests.helpers import files_of, mert, prepare, tone
from tests.prepare.corpora import clips_of, downgrade_to_format_2, other_version, song, splits_of, write_song

SONGS = 4
SHORT = ("--segment=0.5", "--min-seconds=0.5")


@pytest.fixture
def music(tmp_path):
    for number in range(SONGS):
        write_song(tmp_path / f"music/{number}.flac", song(number))
    return tmp_path / "music"


@pytest.fixture
def data(music, tmp_path, capsys):
    prepare(capsys, music, tmp_path / "data", "--segment=4")
    return tmp_path / "data"


def numbers_in(data, split):
    return [int(name[0]) for name, own in splits_of(data).items() if own == split]


def write_copies(folder, number):
    write_song(folder / f"lossy {number}.mp3", soxr.resample(song(number), 24000, 44100)[:-9000], 44100)
    write_song(folder / f"quiet {number}.wav", song(number)[:-1] / 4)
    write_song(folder / f"trimmed {number}.flac", song(number)[50_000:])


def test_copies_in_a_new_library_count_once_and_the_longest_is_kept(music, tmp_path, capsys):
    for number in range(SONGS):
        write_copies(music / "copies", number)
    printed = prepare(capsys, music, tmp_path / "data")
    assert list(splits_of(tmp_path / "data")) == [f"{number}.flac" for number in range(SONGS)]
    assert "copies/lossy 0.mp3: a copy of 0.flac" in printed
    assert {split: len(clips) for split, clips in clips_of(tmp_path / "data").items()} == {"train": 3, "valid": 1}


@pytest.mark.parametrize("is_older", [False, True])
def test_later_copies_of_the_validation_track_stay_out_of_training(music, data, capsys, is_older):
    before, (held_out,) = clips_of(data), numbers_in(data, "valid")
    if is_older:
        downgrade_to_format_2(data)
    write_copies(music, held_out)
    prepare(capsys, music, data)
    assert clips_of(data) == before


def test_a_copy_takes_the_place_and_the_split_of_a_pruned_original(music, data, capsys):
    (held_out,) = numbers_in(data, "valid")
    write_copies(music, held_out)
    prepare(capsys, music, data)
    (music / f"{held_out}.flac").unlink()
    prepare(capsys, music, data, "--prune")
    splits = splits_of(data)
    assert len(splits) == SONGS and splits[f"quiet {held_out}.wav"] == "valid"


def test_a_copy_that_arrives_after_its_original_was_pruned_returns_to_that_split(music, data, capsys):
    trained, (held_out,) = numbers_in(data, "train")[0], numbers_in(data, "valid")
    for number in (trained, held_out):
        (music / f"{number}.flac").unlink()
    prepare(capsys, music, data, "--prune")
    write_song(music / "again.wav", song(trained) / 2)  # a new track would fill the empty validation split
    prepare(capsys, music, data)
    assert splits_of(data)["again.wav"] == "train"


def test_a_mix_with_the_validation_track_is_kept_in_validation(music, data, capsys):
    (held_out,) = numbers_in(data, "valid")
    write_song(music / "mix.flac", np.concatenate([song(10), song(held_out), song(11)]))
    prepare(capsys, music, data)
    assert splits_of(data)["mix.flac"] == "valid"


def test_a_mix_of_tracks_from_both_splits_is_left_out(music, data, capsys):
    before, numbers = clips_of(data), [*numbers_in(data, "valid"), *numbers_in(data, "train")[:2]]
    write_song(music / "mix.flac", np.concatenate([song(number) for number in numbers]))
    for _ in range(2):
        assert "mix.flac: its sound, name or group ties it to tracks in both splits" in prepare(capsys, music, data)
        assert clips_of(data) == before


def test_copies_in_both_splits_of_an_older_corpus_are_named_and_go_with_prune(music, data, capsys, monkeypatch):
    (held_out,) = numbers_in(data, "valid")
    write_song(music / "twin.wav", song(held_out) / 2)
    with monkeypatch.context() as patch:  # as the releases of format 2 did
        patch.setattr(pipeline, "find_copies", lambda *_, rechecks: np.zeros((0, 3), np.int64))
        prepare(capsys, music, data)
    before, splits = clips_of(data), splits_of(data)
    downgrade_to_format_2(data)
    assert f"twin.wav: a copy of {held_out}.flac, which is in the other split" in prepare(capsys, music, data)
    assert clips_of(data) == before
    prepare(capsys, music, data, "--prune")
    assert splits.pop("twin.wav") == "train" and splits_of(data) == splits


@pytest.mark.parametrize("change", ["solo", "ending"])
def test_another_version_is_kept_in_the_split_of_the_first(music, data, capsys, change):
    before = splits_of(data)
    for number in range(SONGS):
        write_song(music / f"version {number}.flac", other_version(song(number), change))
    prepare(capsys, music, data)
    assert splits_of(data) == before | {f"version {name}": split for name, split in before.items()}


def test_a_version_that_an_earlier_release_left_out_comes_back(music, data, capsys, monkeypatch):
    before = splits_of(data)
    write_song(music / "version.flac", other_version(song(1), "solo")[:-1])
    with monkeypatch.context() as patch:  # as the release of format 3 did
        patch.setattr(fingerprints, "_is_even", lambda errors: True)
        assert "version.flac: a copy of 1.flac" in prepare(capsys, music, data)
    header = json.loads((data / "corpus.json").read_text())
    (data / "corpus.json").write_text(json.dumps(header | {"format": 3}))
    prepare(capsys, music, data)
    assert splits_of(data) == before | {"version.flac": before["1.flac"]}


@pytest.mark.parametrize("split", ["train", "valid"])
def test_the_full_track_takes_the_place_of_its_preview(music, data, capsys, split):
    number = numbers_in(data, split)[0]
    write_song(music / "full.flac", np.concatenate([song(number), song(10)[:240_000]]))
    assert f"{number}.flac: a copy of full.flac" in prepare(capsys, music, data)
    assert len(splits := splits_of(data)) == SONGS and splits["full.flac"] == split


def test_a_jingle_does_not_draw_its_shows_into_validation(tmp_path, capsys):
    for number in range(20):
        write_song(tmp_path / f"music/{number}.flac", song(number, 5))
    prepare(capsys, music := tmp_path / "music", data := tmp_path / "data")
    (jingle,) = (name for name, split in splits_of(data).items() if split == "valid")
    for number in range(12):
        show = [song(int(jingle.removesuffix(".flac")), 5), song(100 + number)]
        write_song(music / f"show {number}.flac", np.concatenate(show))
    prepare(capsys, music, data)
    splits = splits_of(data)
    assert sum(name.startswith("show") for name in splits) == 12
    assert 1 <= list(splits.values()).count("valid") <= 3 and splits.get(jingle) != "valid"


@pytest.mark.parametrize("order", [("mp3", "flac", "wav"), ("flac", "mp3", "wav"), ("mp3 flac wav",)])
def test_the_best_copy_is_kept_whenever_it_comes(music, tmp_path, capsys, order):
    for suffixes in order:
        for suffix in suffixes.split():  # the MP3 is the longest, as its padding makes it
            write_song(music / f"piece in {suffix}.{suffix}", np.pad(song(10), (0, 2000 * (suffix == "mp3"))))
        prepare(capsys, music, tmp_path / "data")
    (kept,) = (name for name in splits_of(tmp_path / "data") if name.startswith("piece"))
    assert not kept.endswith("mp3")


@pytest.mark.parametrize("songs", [4, 25])
@pytest.mark.parametrize("layout", ["train/song {}/{}.wav", "song {}.{}.wav", "{2}/Dev/song {0}/{1}.wav"])
def test_a_mixture_and_its_stems_share_a_split_by_default(tmp_path, capsys, songs, layout):
    stems = ("mixture", "vocals", "drums", "bass", "other")
    for first_stems in (2, 5):
        for piece, stem in np.ndindex(songs, first_stems):
            name = layout.format(piece, stems[stem], "Sources" if stem else "Mixtures")
            write_song(tmp_path / "music" / name, tone(0.5, frequency_hz=200 + 5 * piece + stem))
        prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT)
        valid = [re.search(r"song \d+", n)[0] for n, split in splits_of(tmp_path / "data").items() if split == "valid"]
        assert len(valid) == first_stems and len(set(valid)) == 1


def test_the_copy_of_a_clip_that_leaves_validation_stays_out(tmp_path, capsys):
    for number, suffix in itertools.product((1, 2), ("flac", "mp3")):
        write_song(tmp_path / f"music/clip{number}.{suffix}", song(number, 40)[:288_000])
    prepare(capsys, music := tmp_path / "music", data := tmp_path / "data")
    write_song(music / "mix.flac", np.r_[song(1, 40), song(2, 40)])
    prepare(capsys, music, data)
    before = clips_of(data)
    prepare(capsys, music, data)
    assert clips_of(data) == before and not any(name.endswith("mp3") for name in splits_of(data))


def test_the_reader_finds_a_track_by_sound_or_by_digest(music, data):
    clips = clips_of(data)
    with open_catalog(data) as reader:
        for number in range(SONGS):
            (((track, match),),) = reader.find_all([fingerprint_of([song(number) / 2], 24000)])
            assert track.source == f"{number}.flac" and match.is_copy
            assert reader.with_digest(file_digest(music / track.source)) == [track]
            first = 3 * list(reader.tracks(track.split)).index(track)
            stored = b"".join(clip.samples for clip in clips[track.split][first : first + 3])
            np.testing.assert_allclose(np.frombuffer(stored, np.int16) / 32768, song(number), atol=1e-4)
        assert reader.find_all([fingerprint_of([song(10)], 24000)]) == [[]]
    downgrade_to_format_2(data)
    with open_catalog(data) as reader:
        assert reader is None


@pytest.fixture
def suite(tmp_path):
    """An excerpt of song 1, all of song 10, and a tone that has no fingerprint."""
    clips = {"a.mp3": song(1)[48_000:240_000] / 2, "b.flac": song(10), "c.wav": tone(4)}
    for name, samples in clips.items():
        write_song(tmp_path / "suite" / name, samples)
    (tmp_path / "suite/table.csv").write_text("path,label\n" + "".join(f"{name},x\n" for name in clips))
    (tmp_path / "suite/suite.yaml").write_text("tasks: {task: {table: table.csv, target: label}}")
    return tmp_path / "suite/suite.yaml"


@pytest.mark.parametrize("corpus_exists", [False, True])
def test_exclude_keeps_a_suite_out_also_of_later_additions(music, suite, tmp_path, capsys, corpus_exists):
    data = tmp_path / "data"
    if corpus_exists:
        prepare(capsys, music, data)
    assert "1.flac: excluded: it has the audio of" in prepare(capsys, music, data, "--exclude", suite)
    write_song(music / "later.wav", song(10) / 2)
    shutil.copy(suite.with_name("c.wav"), music / "tone.wav")
    (music / "1.flac").rename(music / "moved.flac")
    prepare(capsys, music, data)
    assert list(splits_of(data)) == ["0.flac", "2.flac", "3.flac"]


def write_albums(music, artists=10, albums=2, songs=2):
    for number, (artist, album, _) in enumerate(np.ndindex(artists, albums, songs)):
        name = f"Artist {artist}".upper() if album else f"Artist  {artist}"
        write_song(music / f"{artist}/{album}/{number}.flac", tone(0.5, frequency_hz=200 + number), artist=name)


@pytest.mark.parametrize(("group_by", "depth", "size"), [("artist", 1, 4), ("folder:1", 1, 4), ("folder:2", 2, 2)])
def test_a_group_stays_in_one_split_also_when_it_grows(tmp_path, capsys, group_by, depth, size):
    write_albums(music := tmp_path / "music")
    prepare(capsys, music, data := tmp_path / "data", *SHORT, "--group-by", group_by)
    valid = [name for name, split in splits_of(data).items() if split == "valid"]
    assert len(valid) == size and len({tuple(name.split("/")[:depth]) for name in valid}) == 1
    later = f"{valid[0].rpartition('/')[0]}/later.flac"
    write_song(music / later, tone(0.5, frequency_hz=900), artist=f"artist {later[0]}")
    prepare(capsys, music, data)
    assert splits_of(data)[later] == "valid"


def test_a_track_that_is_moved_into_a_group_of_the_other_split_is_left_out_while_it_is_there(tmp_path, capsys):
    write_albums(music := tmp_path / "music", artists=3)
    prepare(capsys, music, data := tmp_path / "data", *SHORT, "--group-by=folder:1")
    before = splits_of(data)
    trained, held_out = min(before, key=before.get), max(before, key=before.get)
    moved = (music / trained).rename((music / held_out).with_name("moved.flac"))
    assert "is in the other split" in prepare(capsys, music, data)
    assert splits_of(data) == {name: split for name, split in before.items() if name != trained}
    moved.rename(music / trained)
    prepare(capsys, music, data)
    assert splits_of(data) == before


@pytest.mark.parametrize(
    ("group_by", "message"),
    [("folder:1", "already have tracks in both splits"), ("artist", "both splits"), ("folder:0", "folder:DEPTH")],
)
def test_a_grouping_that_does_not_fit_is_refused(tmp_path, capsys, group_by, message):
    write_albums(music := tmp_path / "music", artists=2)
    prepare(capsys, music, data := tmp_path / "data", *SHORT)
    before = files_of(data)
    status, printed = mert(capsys, "prepare", music, data, "--group-by", group_by)
    assert status == 2 and message in printed and files_of(data) == before


def test_grouping_by_artist_without_any_tags_is_refused(music, tmp_path, capsys):
    status, printed = mert(capsys, "prepare", music, tmp_path / "data", "--group-by=artist")
    assert status == 2 and "no track has an artist tag" in printed
