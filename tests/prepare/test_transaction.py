"""A library that moves, and a `prepare` that is cut short."""

import csv
import itertools
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mert_plugin.cli.check import check_corpus
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.stores import store_at
from mert_plugin.data.corpus import open_corpus
from mert_plugin.data.generations import reading
from tests.helpers import files_of, mert, prepare
from tests.prepare.corpora import (
    OPTIONS,
    clips_of,
    downgrade_to_format_2,
    is_packed,
    killed_prepare,
    states_during_prepare,
    write_piece,
)


def options_of(data, **changes):
    return TaskOptions(data=str(data), labels=["peak_0"], label_rate=75, sample_rate=24000, **changes)


def contents(data):
    """The split of each piece. Fails unless the corpus is whole, and every label belongs to its audio."""
    if isinstance(data, Path):  # at a URL, this would take a request for each clip
        problems = check_corpus(options_of(data), decode=True).problems
        assert [problem for problem in problems if not re.search("valid.* lists no clips", problem)] == []
    sides, clips = {}, clips_of(data)
    for split, own in clips.items():
        for clip in own:
            number = round(np.abs(np.frombuffer(clip.samples, np.int16)).max() / 32768 * 200)
            assert set(clip.labels["peak_0"]) == {number}
            assert sides.setdefault(number, split[:5]) == split[:5]
    shards = [clip.samples for split, own in clips.items() if "_" in split for clip in own]
    assert not shards or sorted(shards) == sorted(clip.samples for clip in clips["train"])
    return sides


@pytest.fixture
def music(tmp_path):
    for number in range(1, 11):
        write_piece(tmp_path / "music" / f"{number}.wav", number)
    return tmp_path / "music"


@pytest.fixture
def data(music, tmp_path, capsys):
    assert "10 added, 0 moved, 0 changed, 0 missing, 0 skipped" in prepare(capsys, music, tmp_path / "data", *OPTIONS)
    return tmp_path / "data"


def segments(data):
    return {name: content for name, content in files_of(data).items() if name.endswith(".flac")}


def test_a_drive_that_is_away_costs_nothing(music, tmp_path, capsys):
    links, data = tmp_path / "links", tmp_path / "data"
    links.mkdir()
    for file in music.iterdir():
        (links / file.name).symlink_to(file)
    prepare(capsys, links, data, *OPTIONS)
    before = contents(data), segments(data)
    music.rename(tmp_path / "away")
    assert "10 missing" in prepare(capsys, links, data) and (contents(data), segments(data)) == before
    assert mert(capsys, "prepare", links, data, "--prune")[0] == 2 and (contents(data), segments(data)) == before


def test_tracks_that_leave_and_come_back_keep_their_sides_even_when_pruned(music, data, tmp_path, capsys):
    before = contents(data)
    leaving = sorted(before, key=before.get)[-4:]  # with the one for validation
    for prune in ([], ["--prune"]):
        for number in leaving:
            (music / f"{number}.wav").rename(tmp_path / f"{number}.wav")
        printed = prepare(capsys, music, data, *prune)
        assert all(f"  {number}.wav" in printed for number in leaving) and ("4 missing" in printed) != bool(prune)
        assert contents(data) == {n: side for n, side in before.items() if not prune or n not in leaving}
        assert len(segments(data)) == (12 if prune else 20)
        for number in leaving:
            (tmp_path / f"{number}.wav").rename(music / f"back{number}.wav" if prune else music / f"{number}.wav")
        prepare(capsys, music, data)
        assert contents(data) == before


def test_moved_and_retagged_tracks_are_not_cut_again(music, data, tmp_path, capsys):
    before = contents(data), segments(data)
    (tmp_path / "renamed").mkdir()
    music.rename(moved := tmp_path / "renamed/album")
    soundfile.write(moved / "1.flac", soundfile.read(moved / "1.wav", dtype="int16")[0], 24000)
    (moved / "1.wav").unlink()
    assert "0 added, 10 moved, 0 changed, 0 missing" in prepare(capsys, tmp_path / "renamed", data)
    assert (contents(data), segments(data)) == before


@pytest.mark.parametrize("first_is_gone", [False, True])
@pytest.mark.parametrize("in_common", [0, 1, 4])
def test_another_album_with_the_same_names_and_sizes_is_refused(
    music, data, tmp_path, capsys, in_common, first_is_gone
):
    for number in range(1, 11):
        write_piece(tmp_path / "other" / f"{number}.wav", number + 20 * (number > in_common))
    if first_is_gone:
        shutil.rmtree(music)
    before = files_of(data)
    status, printed = mert(capsys, "prepare", tmp_path / "other", data, "--prune")
    assert status == 2 and f"was made from {music}" in printed and "Choose another DATA" in printed
    assert files_of(data) == before


def test_another_album_at_the_same_path_takes_a_prune(music, data, capsys):
    before = files_of(data)
    for number in range(1, 11):
        write_piece(music / f"{number}.wav", 20 + number)
    status, printed = mert(capsys, "prepare", music, data)
    assert status == 2 and "give --prune" in printed and files_of(data) == before
    assert "10 changed" in prepare(capsys, music, data, "--prune")


def test_a_track_has_changed_only_if_the_first_folder_has_lost_it(music, data, tmp_path, capsys):
    write_piece(shutil.copytree(music, tmp_path / "copy") / "3.wav", 50)
    assert "lacks 1 of the tracks (3.wav)" in mert(capsys, "prepare", tmp_path / "copy", data)[1]
    shutil.rmtree(music)
    assert "0 added, 0 moved, 1 changed, 0 missing" in prepare(capsys, tmp_path / "copy", data)


def test_a_moved_folder_is_known_by_its_samples_under_any_cutting(music, data, tmp_path, capsys):
    before = contents(data)
    for file in music.rename(tmp_path / "moved").glob("*.wav"):
        soundfile.write(file.with_suffix(".flac"), soundfile.read(file, dtype="int16")[0], 24000)
        file.unlink()
    prepare(capsys, tmp_path / "moved", data, "--codec=pcm")
    prepare(capsys, (tmp_path / "moved").rename(tmp_path / "again"), data, "--segment=1")
    assert contents(data) == before


def test_the_fix_that_is_named_gives_one_corpus_of_both_albums(music, data, tmp_path, capsys):
    write_piece(tmp_path / "other/1.wav", 50)
    (tmp_path / "both").mkdir()
    for album in (music, tmp_path / "other"):
        (tmp_path / "both" / album.name).symlink_to(album)
    assert "1 added, 10 moved, 0 changed, 0 missing" in prepare(capsys, tmp_path / "both", data)


def test_a_carriage_return_in_a_name_does_not_split_its_row(music, data, capsys):
    (music / "=a\rb.wav").write_text("junk")
    prepare(capsys, music, data)
    with open(data / "left_out.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["file", "'=a\rb.wav"]


def test_a_copy_of_the_validation_track_does_not_get_into_training(music, data, capsys):
    before = contents(data)
    trained, *_, held_out = sorted(before, key=before.get)
    shutil.copy(music / f"{held_out}.wav", music / f"{trained}.wav")
    assert f"{trained}.wav: a copy of {held_out}.wav" in prepare(capsys, music, data)
    assert contents(data) == before


def test_labels_of_another_tool_do_not_stay_beside_new_audio(music, data, capsys, caplog):
    shutil.copy(data / "train.peak_0", data / "train.mine")
    prepare(capsys, music, data)
    theirs, trained = (data / "train.mine").read_bytes(), min(contents(data), key=contents(data).get)
    write_piece(music / f"{trained}.wav", 50)
    assert "1 changed" in prepare(capsys, music, data) and "train.mine" in caplog.text
    assert not (data / "train.mine").exists() and (data / "outdated_labels/train.mine").read_bytes() == theirs


def test_a_run_keeps_reading_the_corpus_that_it_began_with(music, data, capsys, caplog):
    prepare(capsys, music, data, "--shards=2")
    expected, corpus = (
        (data / "train_1_2.tsv").read_text().splitlines()[1:],
        open_corpus(options_of(data)),
    )
    with reading(data):
        corpus.split("train_0_2")
        for number in range(1, 11):
            write_piece(music / f"{number}.wav", 20 + number)
        prepare(capsys, music, data, "--shards=3", "--prune")
        later = corpus.split("train_1_2")
        assert [f"{later.manifest.name(row)}\t12000" for row in later.rows] == expected
        assert not any(map(later.audio_problem, later.rows)) and "no audio is deleted" in caplog.text
    prepare(capsys, music, data, "--prune")
    assert len(segments(data)) == 20 and min(contents(data)) == 21 and not list(data.glob(".versions/*"))


def copied_at_every_point(music, data, *options, has_links):
    return states_during_prepare(data, music, data, *options, has_links=has_links)


def killed_at_every_point(music, data, *options, has_links):
    for at in itertools.count():
        copy = shutil.copytree(data, data.with_name(f"killed at {at}"))
        if not killed_prepare(at, music, copy, *options, has_links=has_links):
            return
        yield copy


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("states", [copied_at_every_point, pytest.param(killed_at_every_point, marks=pytest.mark.long)])
def test_a_kill_at_every_point_leaves_the_old_corpus_or_the_new(tmp_path, capsys, states, has_links):
    music, data = tmp_path / "music", tmp_path / "data"
    for number in (1, 2):
        write_piece(music / f"{number}.wav", number)
    prepare(capsys, music, data, *OPTIONS)
    old, seen = contents(data), set()
    write_piece(music / "1.wav", 3)
    write_piece(music / "2.wav", 4)
    new = {number + 2: side for number, side in old.items()}
    for copy in states(music, data, "--prune", "--shards=2", has_links=has_links):
        if (copy / ".unfinished").exists():
            assert "has not finished changing" in mert(capsys, "check", copy)[1]
            seen.add("refused")
        else:
            found = contents(copy)
            assert found in (old, new), copy
            seen.add("old" if found == old else "new")
        prepare(capsys, music, copy, "--prune", "--shards=2")
        assert contents(copy) == new and len(segments(copy)) == 4, copy
        assert not [path for path in copy.iterdir() if path.is_symlink()]
    assert seen == {"old", "new"} | (set() if has_links else {"refused"})


def test_a_first_prepare_without_hard_links_leaves_a_corpus_that_can_change(music, tmp_path):
    for count in (10, 11):
        write_piece(music / f"{count}.wav", count)
        killed_prepare(-1, music, tmp_path / "data", *OPTIONS, has_links=False)
        assert len(contents(tmp_path / "data")) == count


def test_format_1_remembered_tracks_that_had_left_and_they_stay_out(music, data, capsys):
    record, before = downgrade_to_format_2(data), contents(data)
    for track in record["tracks"]:
        old = {key: track[key] for key in ("source", "segments", "content")} | {
            "stamp": [*track["stamp"][:2], 0.5, 0.5]
        }
        (data / "audio" / track["segments"][0][0]).with_name("track.json").write_text(json.dumps(old))
    kept = {key: record[key] for key in ("cutting", "music", "shards", "splits")}
    (data / "corpus.json").write_text(json.dumps({**kept, "format": 1}))
    gone, moved, *_ = sorted(before, key=before.get)
    rows = (data / "train.tsv").read_text().splitlines(keepends=True)
    (data / "train.tsv").write_text("".join(row for row in rows if f"/{gone}-" not in row))
    (music / f"{gone}.wav").unlink()
    (music / f"{moved}.wav").rename(music / "other.wav")
    audio = segments(data)
    assert "0 added, 1 moved, 0 changed, 0 missing" in prepare(capsys, music, data) and segments(data) == audio
    assert contents(data) == {number: side for number, side in before.items() if number != gone}


def stored_audio(data):
    """The version of each file that holds segments."""
    store = store_at(data)
    return {entry.name: entry for folder in ("audio", "packs") for entry in store.list(folder)}


@pytest.mark.parametrize(
    ("form", "seed"),
    [
        *(("unpacked", 0), ("packed later", 5), ("remote", 6)),
        *(pytest.param("unpacked", seed, marks=pytest.mark.long) for seed in (1, 2, 3)),
        pytest.param("packed", 4, marks=pytest.mark.long),
    ],
)
def test_random_changes_to_a_library_leave_the_corpus_as_a_model_of_it_says(
    music, tmp_path, capsys, request, form, seed
):
    data = request.getfixturevalue("s3").url("data") if form == "remote" else tmp_path / "data"
    prepare(capsys, music, data, *OPTIONS, *["--pack"] * (form == "packed"))
    rng, numbers, names = random.Random(seed), itertools.count(11), (f"a{n % 3}/n{n}.wav" for n in itertools.count())
    library, away = {f"{number}.wav": number for number in range(1, 11)}, []
    sides = dict(after := contents(data))
    source, present = {number: [name] for name, number in library.items()}, set(sides)  # as of the last `prepare`

    def put(name, number):
        write_piece(music / name, number)
        library[name] = number

    for step in range(12 if form == "remote" else 25):
        for change in rng.choices(["add", "move", "replace", "copy", "remove", "restore"], k=rng.randrange(1, 4)):
            name = rng.choice(sorted(library))
            if change in ("add", "replace"):
                put(name if change == "replace" else next(names), next(numbers))
            elif change == "copy":
                put(rng.choice([next(names), rng.choice(sorted(library))]), library[name])
            elif change == "restore" and away:
                put(*away.pop(rng.randrange(len(away))))
            elif change == "move":
                put(next(names), library[name])
            if change == "move" or (change == "remove" and len(set(library.values())) > 5):
                away += [(name, library[name])] * (change == "remove")
                (music / name).unlink(), library.pop(name)

        before, kind, prune = after, rng.choice(["plain", "kill", "kill", "bad"]), rng.random() < 0.2
        arguments = (music, data, f"--shards={rng.choice([0, 2, 3])}", *["--prune"] * prune)
        is_packing = form == "packed later" and step >= 8 and not is_packed(data)
        arguments += ("--pack",) * is_packing
        if kind == "bad":
            bad = rng.choice(
                [["--shards=999"], ["--segment=600", "--min-seconds=100"], ["--teacher=kmeans", "--segment=-1"]]
            )
            status, _ = mert(capsys, "prepare", music, data, *bad, *["--prune"] * ("--segment=600" in bad))
            assert status == 2 and contents(data) == before
            continue
        audio = stored_audio(data)
        if kind == "kill":
            killed_prepare(rng.randrange(16 if form == "remote" else 60), *arguments)
        else:
            prepare(capsys, *arguments)
        assert prune or is_packing or audio.items() <= stored_audio(data).items()
        between = contents(data)
        prepare(capsys, *arguments)
        after, here = contents(data), set(library.values())
        assert between in (before, after)
        assert all(sides.setdefault(number, side) == side for number, side in after.items())
        assert here <= after.keys() <= here | (set() if prune else before.keys())
        for number in before.keys() - after.keys() if not prune else ():  # only new music under its name displaces one
            assert number in present and any(library.get(name) not in (None, *before) for name in source[number])
        source, present = {number: [name for name in library if library[name] == number] for number in here}, here
