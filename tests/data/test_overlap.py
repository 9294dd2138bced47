"""A mixture trains on shared music once, and never on another corpus's validation tracks."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import soundfile

from mert_plugin.config.task import TaskOptions
from mert_plugin.data.catalog import open_catalog
from mert_plugin.data.corpus import open_corpus
from mert_plugin.data.mixture import Mixture
from mert_plugin.dsp.synthesis import synthesise
from tests.helpers import prepare, write_corpus

SECONDS = 12


@cache
def song(number):
    return synthesise(np.random.default_rng(number), SECONDS)


def write_song(folder, number, suffix="flac", volume=1.0, skipped_seconds=0.0):
    folder.mkdir(exist_ok=True)
    audio = song(number)[round(24000 * skipped_seconds) :]
    soundfile.write(folder / f"{number}.{suffix}", audio * volume, 24000)


def songs_in(data, split):
    with open_catalog(data) as record:
        return [int(track.source.split(".")[0]) for track in record.tracks(split)]


def mixed(corpora, weights=(), split="train"):
    options = TaskOptions(str(corpora[0]), list(map(str, corpora[1:])), list(weights), labels=[], sample_rate=24000)
    return Mixture(open_corpus(options), options).split(split)


def tracks_drawn(split):
    """For each corpus, the positions of the tracks that some epoch draws, among those of its manifest."""
    drawn = [split.locate(row) for seed in range(20) for row in split.drawn_rows(np.random.default_rng(seed))]
    firsts = [sorted({part.track_rows(row).start for row in range(len(part.manifest))}) for part in split.parts]
    return [
        sorted({starts.index(part.track_rows(row).start) for owner, row in drawn if owner is part})
        for part, starts in zip(split.parts, firsts)
    ]


def assert_no_leak_and_no_copy(songs, drawn):
    """`songs` has each corpus's song numbers, by split."""
    trained = [own["train"][position] for own, positions in zip(songs, drawn) for position in positions]
    held_out = {song for own in songs for song in own["valid"]}
    assert held_out & {song for own in songs for song in own["train"]}, "the corpora should leak without the rule"
    assert sorted(trained) == sorted({song for own in songs for song in own["train"]} - held_out)


def two_corpora(capsys, tmp_path, second, *flags, **change):
    """The second has the first's validation song and two of its training songs, changed, and three of its own."""
    for number in range(4):
        write_song(tmp_path / "first", number)
    prepare(capsys, tmp_path / "first", tmp_path / "a", "--segment", 6)
    for number in range(4, 7):
        write_song(tmp_path / "second", number)
    prepare(capsys, tmp_path / "second", second, "--segment", 6, *flags)
    for number in [*songs_in(tmp_path / "a", "valid"), *songs_in(tmp_path / "a", "train")[:2]]:
        write_song(tmp_path / "second", number, **change)
    prepare(capsys, tmp_path / "second", second)
    corpora = [second, tmp_path / "a"]
    return corpora, [{split: songs_in(data, split) for split in ("train", "valid")} for data in corpora]


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_quieter_trimmed_mp3_copies_neither_leak_nor_count_twice(request, capsys, tmp_path, place):
    second = tmp_path / "b" if place == "folder" else request.getfixturevalue("s3").url()
    corpora, songs = two_corpora(capsys, tmp_path, second, suffix="mp3", volume=0.5, skipped_seconds=0.7)
    drawn = tracks_drawn(mixed(corpora, [0.8, 0.2]))
    assert_no_leak_and_no_copy(songs, drawn)
    assert len(drawn[1]) == len(set(songs[1]["train"]) - set(songs[0]["valid"])), "the smaller corpus keeps its own"


def test_a_corpus_without_fingerprints_is_matched_by_its_samples(capsys, tmp_path):
    corpora, songs = two_corpora(capsys, tmp_path, tmp_path / "b", "--pack")
    (tmp_path / "a" / "corpus.json").write_text(json.dumps({"format": 2}))
    assert_no_leak_and_no_copy(songs, tracks_drawn(mixed(corpora)))


def test_manifests_of_another_tool_are_matched_by_their_files(tmp_path):
    first = write_corpus(tmp_path / "first", clips=4)  # it trains on 0.wav to 3.wav, and validates on 4.wav to 6.wav
    (second := tmp_path / "second").mkdir()
    for split, clips in {"train": [1, 5], "valid": [2]}.items():
        (second / f"{split}.tsv").write_text(f"{first}\n" + "".join(f"{clip}.wav\t24000\n" for clip in clips))
    names = [[part.manifest.name(row) for row in part.rows] for part in mixed([first, second]).parts]
    assert names == [["0.wav", "3.wav"], ["1.wav"]]


def test_a_second_copy_of_a_corpus_gives_up_its_share(twins, tmp_path, caplog):
    split = mixed([twins[1], shutil.copytree(twins[1], tmp_path / "copy")], [0.3, 0.7], "train")
    assert sorted(split.drawn_rows(np.random.default_rng(0))) == split.parts[0].rows.tolist()
    assert "All music of" in caplog.text
