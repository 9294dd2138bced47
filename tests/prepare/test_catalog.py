"""The catalog: its parts, its index of fingerprints, and its frozen files."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.stores import store_at
from mert_plugin.data import catalog, catalog_files
from mert_plugin.data.catalog import Database, open_catalog
from mert_plugin.data.catalog_files import CatalogFiles, FingerprintIndex
from mert_plugin.data.tracks import Track
from mert_plugin.dsp.fingerprints import fingerprint_of
from mert_plugin.prepare.scan import Cutter
from tests.helpers import ROOT, files_of, mert, prepare
from tests.prepare.corpora import clips_of, empty_catalog, splits_of, write_piece, write_song

SHORT = ("--segment=1", "--min-seconds=0.5")
TRACKS = 40


@pytest.fixture
def music(tmp_path):
    for number in range(1, TRACKS + 1):
        write_piece(tmp_path / "music" / f"{number}.wav", number)
    return tmp_path / "music"


@pytest.fixture
def data(music, tmp_path, capsys, monkeypatch):
    """Its catalog has 16 parts, and one for validation."""
    monkeypatch.setattr(catalog, "PART_TRACKS", 4)
    prepare(capsys, music, tmp_path / "data", *SHORT)
    return tmp_path / "data"


def parts(data):
    return json.loads((data / "corpus.json").read_text())["parts"]


def test_adding_a_track_rewrites_one_part(music, data, capsys):
    before = parts(data)
    write_piece(music / "new.wav", 50)
    assert "1 added, 0 moved, 0 changed, 0 missing" in prepare(capsys, music, data)
    assert len(before) == 17 and sum(old != new for old, new in zip(before, parts(data))) == 1


def test_a_rank_reads_only_its_share_of_the_catalog_and_of_the_source(music, data, capsys, monkeypatch):
    write_piece(music / "new.wav", 50)
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "8")
    monkeypatch.setattr(RankInfo, "with_absent", lambda share, marks: [share])  # as if the others had begun
    fetch, stat = CatalogFiles.local, os.stat
    for task in range(7):
        fetched, examined = set(), set()
        with monkeypatch.context() as patch:
            patch.setenv("SLURM_ARRAY_TASK_ID", str(task))
            patch.setattr(CatalogFiles, "local", lambda files, name, to=fetched: to.add(name) or fetch(files, name))
            patch.setattr(os, "stat", lambda path, to=examined, **given: to.add(str(path)) or stat(path, **given))
            assert "has cut its tracks" in prepare(capsys, music, data)
        assert 1 < len(fetched) <= 7
        assert len([path for path in examined if path.startswith(f"{music}/")]) in (5, 6)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    assert "1 added" in prepare(capsys, music, data)


def test_a_rank_knows_a_moved_track_that_another_part_records(music, data, capsys, monkeypatch):
    before = clips_of(data)
    for number in range(1, 11):
        (music / f"{number}.wav").rename(music / f"{number}.x.wav")
    monkeypatch.setattr(Cutter, "cut", None)
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "4")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert "0 added, 10 moved" in prepare(capsys, music, data) and clips_of(data) == before


def test_a_damaged_part_is_named_and_nothing_changes(music, data, capsys):
    (path := data / "record" / parts(data)[3]).write_bytes(b"junk")
    before = files_of(data)
    status, printed = mert(capsys, "prepare", music, data)
    assert status == 2 and f"{path} is missing or damaged" in printed and files_of(data) == before


def test_a_full_scratch_disk_is_named_and_nothing_changes(music, data, capsys, monkeypatch):
    connect, before = Database.__init__, files_of(data)

    def with_little_space(database, path):
        connect(database, path)
        database.run("PRAGMA max_page_count = 12")

    monkeypatch.setattr(Database, "__init__", with_little_space)
    status, printed = mert(capsys, "prepare", music, data)
    assert status == 2 and "Set TMPDIR" in printed and files_of(data) == before


def test_any_names_are_stored_exactly_and_in_their_order(tmp_path):
    table = empty_catalog(tmp_path)

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.text(st.characters(categories=["L", "C", "P", "Z"]), max_size=4), unique=True, max_size=5))
    def check(names):
        for track in table.tracks():
            table.delete(track)
        tracks = [Track(name, [1, "etag"], [["a/b/00003.wav", 7]], unit=name, codec="pcm") for name in names]
        for track in tracks:
            table.insert(track)
        assert list(table.tracks()) == sorted(tracks, key=lambda track: track.source)

    check()


@pytest.mark.parametrize("queried", [1, 300])
def test_the_index_finds_what_a_comparison_of_all_keys_finds(tmp_path, monkeypatch, queried):
    monkeypatch.setattr(catalog_files, "_BLOCK_PAIRS", 4)
    monkeypatch.setattr(catalog_files, "_MOST_PAIRS", 1000)
    monkeypatch.setattr(catalog_files, "_MOST_BLOCKS_READ", 16)
    rng = np.random.default_rng(0)
    index = FingerprintIndex(CatalogFiles(store_at(tmp_path), tmp_path / "new"), [], [])
    stored = [set(rng.integers(2000, size=8).tolist()) for _ in range(300)]
    for number, keys in enumerate(stored):
        index.add(f"{number:016x}", b"fingerprint", list(keys))
        if number % 7 == 5:
            index.flush()
    for first in range(0, 300, queried * 10):
        queries = stored[first : first + queried]
        expected = [[number for number, keys in enumerate(stored) for _ in keys & query] for query in queries]
        assert list(map(sorted, index.search(list(map(list, queries))))) == expected
    assert len(index.key_files) < 8


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("name", ["corpus", "packed_corpus"])
def test_a_frozen_corpus_knows_its_tracks_by_their_samples_and_their_sound(tmp_path, capsys, name, version):
    data = shutil.copytree(ROOT / f"tests/format_{version}" / name, tmp_path / "data")
    before = clips_of(data)
    assert splits_of(data) == {"0.flac": "train", "1.flac": "valid"}
    samples = {split: np.frombuffer(clips[0].samples, np.int16) for split, clips in before.items()}
    with open_catalog(data) as reader:
        (found,) = reader.find_all([fingerprint_of([samples["valid"] / 65536], 24000)])
    assert [track.source for track, _ in found] == ["1.flac"]
    write_song(tmp_path / "music/a/0.wav", samples["train"])
    write_song(tmp_path / "music/a/1.wav", samples["valid"])
    write_song(tmp_path / "music/quiet.wav", samples["valid"] // 2)
    printed = prepare(capsys, tmp_path / "music", data)
    assert "2 moved" in printed and "quiet.wav: a copy of a/1.wav" in printed and clips_of(data) == before
