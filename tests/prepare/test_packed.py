"""`--pack`, and a corpus at a URL."""

import shutil

import pytest

from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.stores import store_at
from mert_plugin.core.urls import location
from mert_plugin.data import packs
from mert_plugin.data.generations import read_generation, reading
from mert_plugin.prepare.packed import PackStorage
from mert_plugin.prepare.scan import Cutter
from tests.helpers import files_of, mert, prepare
from tests.prepare.corpora import (
    OPTIONS,
    clips_of,
    downgrade_to_format_2,
    song,
    splits_of,
    start_prepare,
    states_during_prepare,
    was_killed,
    write_piece,
    write_song,
)
from tests.runs import assert_same_weights, train


@pytest.fixture
def music(tmp_path):
    for number in range(1, 7):
        write_piece(tmp_path / "music" / f"{number}.wav", number)
    return tmp_path / "music"


@pytest.fixture
def unpacked(music, tmp_path, capsys):
    prepare(capsys, music, tmp_path / "unpacked", *OPTIONS)
    return tmp_path / "unpacked"


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 40_000)


@pytest.fixture(params=["folder", "url"])
def place(request, tmp_path):
    return request.getfixturevalue("s3").url("data") if request.param == "url" else tmp_path / "data"


def names(data, folder=""):
    return [entry.name for entry in store_at(data).list(folder)]


@pytest.mark.parametrize("codec", ["flac", "pcm"])
def test_a_packed_corpus_has_the_clips_of_an_unpacked_one(music, unpacked, place, capsys, small_packs, codec):
    prepare(capsys, music, place, *OPTIONS, "--pack", "--codec", codec)
    assert clips_of(place) == clips_of(unpacked)
    assert not names(place, "audio") and (codec == "flac" or len(names(place, "packs")) == 6)


def test_a_fitted_teacher_at_a_url_is_that_of_an_unpacked_corpus_and_labels_later_music(tmp_path, capsys, s3):
    music, url = tmp_path / "music", s3.url("data")
    for count, options in ((3, ["--teacher=kmeans", "--segment=2"]), (4, [])):
        write_song(music / f"{count}.flac", song(count)[: 4 * 24000])
        write_song(music / f"{count + 10}.flac", song(count + 10)[: 5 * 24000 + 7])
        for data in (url, tmp_path / "unpacked"):
            prepare(capsys, music, data, *options)
        assert clips_of(url) == clips_of(tmp_path / "unpacked")
    prepare(capsys, music, tmp_path / "adopted", "--teacher-from", url, "--segment=2")
    assert (tmp_path / "adopted/labels.json").read_text() == (tmp_path / "unpacked/labels.json").read_text()


@pytest.mark.parametrize("is_older", [False, True])
def test_packing_in_place_needs_no_source_and_keeps_every_row_and_label(
    music, unpacked, capsys, small_packs, monkeypatch, is_older
):
    before = clips_of(unpacked)
    shutil.rmtree(music)
    if is_older:
        downgrade_to_format_2(unpacked)
    monkeypatch.setattr("tests.prepare.corpora.PeakTeacher.forward", None)  # the labels are carried over
    prepare(capsys, unpacked, "--pack")
    assert clips_of(unpacked) == before
    assert not [name for name in files_of(unpacked) if name.endswith((".flac", ".tsv", ".peak_0"))]


def test_a_stopped_run_continues_exactly_on_the_corpus_packed_in_place(tmp_path, capsys):
    for number in range(4):
        write_song(tmp_path / f"music/{number}.flac", song(number)[: 5 * 24000 + 1000 * number])
    prepare(capsys, tmp_path / "music", data := tmp_path / "data", "--teacher=kmeans", "--segment=2", "--min-seconds=1")
    options = ("task.labels=[kmeans_logmel]", "dataset.max_valid_steps=1")
    undisturbed = train(data, tmp_path / "undisturbed", *options).ok()
    train(data, tmp_path / "run", *options, stop_at=3).ok(75)
    prepare(capsys, data, "--pack")
    assert_same_weights(train(data, tmp_path / "run", *options).ok(), undisturbed)


def test_packing_leaves_the_users_own_files_and_the_audio_that_they_name(unpacked, capsys):
    shutil.copy(unpacked / "valid.tsv", unpacked / "test.tsv")
    (unpacked / "valid.notes").write_text("mine")
    prepare(capsys, unpacked, "--pack")
    assert (unpacked / "valid.notes").exists() and len(list(unpacked.rglob("*.flac"))) == 12


def test_a_reader_keeps_the_unpacked_files_until_it_has_ended(unpacked, capsys):
    with reading(unpacked):
        prepare(capsys, unpacked, "--pack")
        assert len(list(unpacked.rglob("*.flac"))) == 12
    prepare(capsys, unpacked, "--pack")
    assert not (unpacked / "audio").exists()


def test_what_cannot_be_packed_is_refused_and_stays_as_it_was(unpacked, own_corpus, tmp_path, capsys):
    shutil.copy(unpacked / "train.peak_0", unpacked / "train.mine")
    for data, message in ((unpacked, "labels from another tool"), (own_corpus, "another tool's corpus")):
        before = files_of(data)
        status, printed = mert(capsys, "prepare", data, "--pack")
        assert status == 2 and message in printed and files_of(data) == before


def test_a_url_that_holds_other_audio_is_refused(music, capsys, s3):
    store_at(url := s3.url("other")).write("album/1.mp3", b"music")
    status, printed = mert(capsys, "prepare", music, url)
    assert status == 2 and "is no corpus" in printed and names(url) == ["album/1.mp3"]


def test_adding_a_track_rewrites_no_pack_and_doing_nothing_publishes_nothing(music, place, capsys):
    prepare(capsys, music, place, *OPTIONS, "--pack")
    first = read_generation(store_at(place))
    prepare(capsys, music, place)
    assert read_generation(store_at(place)) == first
    write_piece(music / "7.wav", 7)
    prepare(capsys, music, place)
    old, new = read_generation(store_at(place)).packs
    assert [old] == first.packs and new.segments == 2


def test_prune_leaves_no_byte_of_a_dropped_track(music, unpacked, place, capsys):
    prepare(capsys, music, place, *OPTIONS, "--pack")
    (music / min(splits := splits_of(place), key=splits.get)).unlink()
    for data in (place, unpacked):
        prepare(capsys, music, data, "--prune")
    (pack,) = read_generation(store_at(place)).packs
    assert pack.segments == 10 and names(place, "packs") == [pack.file] and len(names(place, "labels")) == 1
    assert clips_of(place) == clips_of(unpacked)


def test_prune_deletes_no_pack_while_a_run_reads_the_corpus(music, place, capsys):
    prepare(capsys, music, place, *OPTIONS, "--pack")
    (first,) = names(place, "packs")
    (music / min(splits := splits_of(place), key=splits.get)).unlink()
    with reading(location(place)):
        prepare(capsys, music, place, "--prune")
        assert first in names(place, "packs") and len(splits_of(place)) == 5
    store_at(place).write(".locks/reader-killed", b"1700000000")
    prepare(capsys, music, place, "--prune")
    assert first not in names(place, "packs")


def test_the_tracks_of_a_lost_pack_are_cut_again(music, unpacked, place, capsys):
    prepare(capsys, music, place, *OPTIONS, "--pack")
    store_at(place).delete(*names(place, "packs"))
    prepare(capsys, music, place)
    assert clips_of(place) == clips_of(unpacked)


def test_of_two_writers_one_is_told_to_run_again_and_its_work_is_kept(music, place, capsys, monkeypatch):
    prepare(capsys, music, place, *OPTIONS, "--pack")
    write_piece(music / "7.wav", 7)
    arrange = PackStorage.arrange

    def after_another(*arguments):
        monkeypatch.setattr(PackStorage, "arrange", arrange)
        prepare(capsys, music, place, "--shards=2")
        return arrange(*arguments)

    monkeypatch.setattr(PackStorage, "arrange", after_another)
    status, printed = mert(capsys, "prepare", music, place, "--shards=3")
    assert status == 2 and "has changed" in printed and read_generation(store_at(place)).shards == 2
    monkeypatch.setattr(Cutter, "cut", None)
    prepare(capsys, music, place, "--shards=3")
    assert "7.wav" in splits_of(place)


def test_tasks_of_a_slurm_array_each_write_their_own_packs(music, unpacked, place, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "3")
    monkeypatch.setattr(RankInfo, "with_absent", lambda share, marks: [share])  # as if the others had begun
    for done, task in enumerate((2, 0, 1), start=1):
        assert read_generation(store_at(place)) is None
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        prepare(capsys, music, place, *OPTIONS, "--pack")
        assert len(names(place, "packs")) == done
    assert clips_of(place) == clips_of(unpacked) and not names(place, ".cuts")


@pytest.mark.parametrize("form", ["unpacked", "packed", "packed in place", "remote"])
def test_ranks_that_run_at_the_same_time_make_one_corpus(music, unpacked, tmp_path, request, small_packs, form):
    data = request.getfixturevalue("s3").url("data") if form == "remote" else tmp_path / "data"
    arguments = [music, data, *OPTIONS, *["--pack"] * (form == "packed")]
    if form == "packed in place":
        arguments = [shutil.copytree(unpacked, data), "--pack"]
    environ = {"WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "job"}
    ranks = [start_prepare(-1, *arguments, environ={**environ, "RANK": str(rank)}) for rank in range(3)]
    assert [was_killed(rank) for rank in ranks] == [False] * 3
    assert clips_of(data) == clips_of(unpacked)


def test_a_kill_during_packing_in_place_leaves_the_same_clips(tmp_path, capsys):
    for number in (1, 2):
        write_piece(tmp_path / "music" / f"{number}.wav", number)
    prepare(capsys, tmp_path / "music", data := tmp_path / "data", "--segment=1", "--teacher=peak")
    before, forms = clips_of(data), set()
    for copy in states_during_prepare(data, data, "--pack")[::3]:
        forms.add(read_generation(store_at(copy)) is None)
        assert clips_of(copy) == before, copy
        prepare(capsys, copy, "--pack")
        assert clips_of(copy) == before and not list(copy.rglob("*.flac")) + list(copy.glob("*.tsv")), copy
    assert forms == {False, True}


def test_the_packs_of_a_run_that_was_stopped_do_not_get_into_an_unpacked_corpus(music, unpacked, tmp_path, capsys):
    status, _ = mert(capsys, "prepare", music, data := tmp_path / "data", *OPTIONS, "--pack", "--shards=99")
    assert status == 2 and names(data, "packs")
    prepare(capsys, music, data, *OPTIONS)
    assert clips_of(data) == clips_of(unpacked)
