"""Music as it is shipped: in tar, zip and Parquet files, on a disk or at a URL."""

import csv
import io
import json
import os
import sys
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.prepare.sources.items import Reader
from mert_plugin.prepare.sources.listing import Unit
from mert_plugin.prepare.sources.members import MOST_MEMBER_BYTES
from mert_plugin.storage.stores import store_at
from mert_plugin.storage.stores.local import LocalStore
from tests.helpers import files_of, mert, prepare, tone
from tests.prepare.corpora import clips_of, recorded_tracks, splits_of

SHORT = ("--segment=0.5", "--min-seconds=0.5")


def flac(number):
    soundfile.write(file := io.BytesIO(), tone(1, frequency_hz=200 + 10 * number), 24000, format="FLAC")
    return file.getvalue()


def write_archive(path, members):
    """`members` has pairs of a name and bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members:
                archive.writestr(name, content)
    elif path.suffix == ".parquet":
        cells = [{"bytes": content, "path": name} for name, content in members]
        pyarrow.parquet.write_table(pyarrow.table({"audio": cells}), path, row_group_size=2)
    else:
        with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
            for name, content in members:
                (entry := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path


def tracks(*numbers):
    return [(f"{number}.flac", flac(number)) for number in numbers]


def all_samples(data):
    return sorted(clip.samples for clips in clips_of(data).values() for clip in clips)


def samples_of(*numbers):
    halves = (soundfile.read(io.BytesIO(flac(number)), dtype="int16")[0].reshape(2, -1) for number in numbers)
    return sorted(half.tobytes() for both in halves for half in both)


def reasons(data):
    with open(data / "left_out.csv") as file:
        return {row["file"]: row["reason"] for row in csv.DictReader(file)}


@pytest.fixture
def shards(tmp_path):
    for number, name in enumerate(("a.tar", "deep/b.zip", "c.parquet", "d.tar.gz")):
        write_archive(tmp_path / "music" / name, tracks(*range(3 * number, 3 * number + 3)))
    (tmp_path / "music/loose.flac").write_bytes(flac(12))
    return tmp_path / "music"


def test_audio_in_shards_counts_as_tracks(shards, tmp_path, capsys):
    before = files_of(shards)
    assert "13 added" in prepare(capsys, shards, tmp_path / "data", *SHORT)
    assert all_samples(tmp_path / "data") == samples_of(*range(13))
    assert files_of(shards) == before


def test_shards_at_a_url_give_the_same_corpus(shards, tmp_path, capsys, s3):
    store = store_at(url := s3.url("music"))
    for name, content in files_of(shards).items():
        store.write(name, content)
    prepare(capsys, shards, tmp_path / "local", *SHORT)
    s3.proxy.fail_every = 3
    prepare(capsys, url, tmp_path / "data", *SHORT)
    assert s3.proxy.failures > 0
    assert clips_of(tmp_path / "data") == clips_of(tmp_path / "local")


def test_only_a_new_shard_is_opened(shards, tmp_path, capsys, monkeypatch):
    prepare(capsys, shards, tmp_path / "data", *SHORT)
    write_archive(shards / "e.tar", tracks(20))
    opened, original = [], LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda store, name: opened.append(name) or original(store, name))
    assert "1 added, 0 moved, 0 changed, 0 missing" in prepare(capsys, shards, tmp_path / "data")
    assert opened == ["e.tar"]


def test_tracks_that_move_into_other_shards_keep_their_segments_and_splits(shards, tmp_path, capsys):
    prepare(capsys, shards, data := tmp_path / "data", *SHORT)
    before = {track.content: (track.segments, track.split) for track in recorded_tracks(data, "state = 'present'")}
    write_archive(tmp_path / "other/all.zip", tracks(*range(13)))
    assert "0 added, 13 moved, 0 changed, 0 missing" in prepare(capsys, tmp_path / "other", data)
    assert {t.content: (t.segments, t.split) for t in recorded_tracks(data, "state = 'present'")} == before


def test_a_member_that_leaves_its_shard_is_missing(shards, tmp_path, capsys):
    prepare(capsys, shards, tmp_path / "data", *SHORT)
    write_archive(shards / "a.tar", tracks(0, 1, 20))
    assert "1 added, 0 moved, 0 changed, 1 missing" in prepare(capsys, shards, tmp_path / "data")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", [".tar", ".zip", ".parquet"])
def test_member_names_never_become_paths(tmp_path, capsys, suffix):
    names = ["../../up.flac", f"{tmp_path}/absolute.flac", "a\\..\\b.flac", "x" * 300 + ".flac", *["same.flac"] * 2]
    write_archive(tmp_path / f"in/music/a{suffix}", [(name, flac(n)) for n, name in enumerate(names)])
    prepare(capsys, tmp_path / "in/music", tmp_path / "in/data", *SHORT)
    assert all_samples(tmp_path / "in/data") == samples_of(*range(6))
    assert [name for name in files_of(tmp_path) if not name.startswith("in/data/")] == [f"in/music/a{suffix}"]


def test_a_link_in_a_tar_is_not_followed(tmp_path, capsys):
    (tmp_path / "private.flac").write_bytes(flac(9))
    with tarfile.open(write_archive(tmp_path / "music/a.tar", tracks(1, 2)), "a") as archive:
        (link := tarfile.TarInfo("link.flac")).type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.flac")
        archive.addfile(link)
    prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT)
    assert reasons(tmp_path / "data") == {"a.tar/link.flac": "a link or a device inside an archive"}


def test_a_member_past_the_limit_is_refused_and_the_rest_is_read(tmp_path, capsys):
    rest = write_archive(tmp_path / "music/a.tar", tracks(1, 2)).read_bytes()
    (entry := tarfile.TarInfo("huge.wav")).size = 40 * MOST_MEMBER_BYTES
    with open(tmp_path / "music/a.tar", "wb") as file:  # a sparse file
        file.write(entry.tobuf())
        file.seek(entry.size, os.SEEK_CUR)
        file.write(rest)
    assert "2 added" in prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT)
    assert reasons(tmp_path / "data")["a.tar/huge.wav"].startswith("too large: the limit for a file in an archive is 1")


@pytest.mark.parametrize("into_third", [0, 100, 1000])
def test_a_truncated_tar_is_named_and_its_first_members_are_used(tmp_path, capsys, into_third):
    with tarfile.open(path := write_archive(tmp_path / "music/a.tar", tracks(1, 2, 3))) as archive:
        end = archive.getmember("3.flac").offset + into_third
    os.truncate(path, end)
    prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT)
    assert all_samples(tmp_path / "data") == samples_of(1, 2)
    assert "the archive is damaged" in reasons(tmp_path / "data")["a.tar"]


def test_parquet_columns_of_other_kinds(tmp_path, capsys):
    (tmp_path / "music").mkdir()
    decoded = {"array": soundfile.read(io.BytesIO(flac(1)))[0], "sampling_rate": 24000}
    tables = {
        "decoded": {"audio": [decoded]},
        "bare": {"flac": [flac(2)], "cover": [b"\x89PNG"]},
        "nameless": {"audio": [{"bytes": flac(3), "path": None}, {"bytes": None, "path": "/elsewhere.flac"}]},
        "metadata": {"title": ["a song"]},
    }
    for name, columns in tables.items():
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "music" / f"{name}.parquet")
    prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT)
    assert all_samples(tmp_path / "data") == samples_of(1, 2, 3)
    assert reasons(tmp_path / "data").keys() == {"metadata.parquet", "nameless.parquet/elsewhere.flac"}


def test_without_pyarrow_the_message_gives_the_install_command(shards, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    status, printed = mert(capsys, "prepare", shards, tmp_path / "data", *SHORT)
    assert status == 2 and 'pip install ".[parquet]"' in printed


def test_artists_come_from_a_webdatasets_json_files_and_from_a_tables_column(tmp_path, capsys):
    first, second, third = tracks(1, 2, 3)
    described = [(f"{n}.json", json.dumps({"artist": name}).encode()) for n, name in ((1, "A"), (2, "B"))]
    write_archive(tmp_path / "music/a.tar", [first, described[0], described[1], second, third])
    table = pyarrow.table({"audio": [{"bytes": flac(4), "path": "4.flac"}], "artist": ["C"]})
    pyarrow.parquet.write_table(table, tmp_path / "music/b.parquet")
    assert "2 .json" in prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT, "--group-by=artist")
    assert [track.artist for track in recorded_tracks(tmp_path / "data", "samples")] == ["A", "B", "", "C"]
    assert len(splits_of(tmp_path / "data")) == 4


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".zip", ".parquet"])
def test_a_damaged_archive_gives_reasons_and_never_an_exception(tmp_path, suffix):
    path = write_archive(tmp_path / f"a{suffix}", [(f"{n}.flac", bytes(range(40))) for n in range(3)])
    whole, problems = path.read_bytes()[:4096], set()

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.integers(0, len(whole)), st.binary(min_size=1, max_size=4), st.booleans())
    def check(position, junk, is_cut):
        path.write_bytes(whole[:position] + (b"" if is_cut else junk + whole[position + len(junk) :]))
        items = list(Reader(store_at(tmp_path), tmp_path).items(Unit(path.name, [])))
        assert [item.is_archive for item in items] == [False] * (len(items) - 1) + [True]
        problems.update(item.problem.partition(":")[0] for item in items)

    check()
    assert "unreadable" in problems
