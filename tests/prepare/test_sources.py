"""Music as it is shipped: in tar, zip and Parquet files, on a disk or at a URL."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import struct
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.core.stores import LocalStore, store_at
from mert_plugin.prepare.archives import MOST_MEMBER_BYTES
from mert_plugin.prepare.sources import SourceFile, SourceReader
from tests.helpers import files_of, mert, prepare, shared, tone, web_server
from tests.prepare.corpora import cataloged_tracks, clips_of, splits_of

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
    before = {track.content: (track.segments, track.split) for track in cataloged_tracks(data, "present")}
    write_archive(tmp_path / "other/all.zip", tracks(*range(13)))
    assert "0 added, 13 moved, 0 changed, 0 missing" in prepare(capsys, tmp_path / "other", data)
    assert {t.content: (t.segments, t.split) for t in cataloged_tracks(data, "present")} == before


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
    assert [track.artist for track in cataloged_tracks(tmp_path / "data", "present")] == ["A", "B", "", "C"]
    assert len(splits_of(tmp_path / "data")) == 4


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".zip", ".parquet"])
def test_a_damaged_archive_gives_reasons_and_never_an_exception(tmp_path, suffix):
    path = write_archive(tmp_path / f"a{suffix}", [(f"{n}.flac", bytes(range(40))) for n in range(3)])
    whole, problems = path.read_bytes()[:4096], set()

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.integers(0, len(whole)), st.binary(min_size=1, max_size=4), st.booleans())
    def check(position, junk, is_cut):
        path.write_bytes(whole[:position] + (b"" if is_cut else junk + whole[position + len(junk) :]))
        items = list(SourceReader(store_at(tmp_path), tmp_path).items(SourceFile(path.name, [])))
        assert [item.is_archive for item in items] == [False] * (len(items) - 1) + [True]
        problems.update(item.problem.partition(":")[0] for item in items)

    check()
    assert "unreadable" in problems


@pytest.mark.parametrize(
    ("folder", "count"),
    [
        ("cached_path_parquet", 2),
        ("stereo_array_parquet", 2),
        ("audio_list_parquet", 6),
        ("unknown_member_suffix", 3),
        ("concatenated_tars", 6),
        ("blocked_gzip_tar", 6),
        ("url_of_one_archive/shard.tar", 3),
    ],
)
def test_ordinary_archives_are_read_whole(tmp_path, capsys, folder, count):
    prepare(capsys, shared("inputs") / folder, tmp_path / "data", "--min-seconds=1")
    assert len(splits_of(tmp_path / "data")) == count and not reasons(tmp_path / "data")


@pytest.mark.parametrize(("folder", "fix"), [("deflate64_zip", "extract the zip"), ("split_zip", "join them")])
def test_a_zip_that_python_cannot_read_is_not_called_damaged(tmp_path, capsys, folder, fix):
    status, printed = mert(capsys, "prepare", shared("inputs") / folder, tmp_path / "data")
    assert status == 2 and fix in printed and "damaged" not in printed


def test_the_url_of_one_archive_is_a_source(tmp_path, capsys):
    write_archive(tmp_path / "site/a.tar", tracks(1, 2, 3))
    write_archive(tmp_path / "site/other.tar", tracks(4))
    with web_server(tmp_path / "site") as url:
        prepare(capsys, f"{url}/a.tar", tmp_path / "data", *SHORT)
    assert all_samples(tmp_path / "data") == samples_of(1, 2, 3)


def test_japanese_folders_in_a_zip_are_groups(tmp_path, capsys):
    prepare(capsys, shared("inputs") / "shift_jis_zip", tmp_path / "data", "--min-seconds=1", "--group-by=folder:2")
    splits = splits_of(tmp_path / "data")
    assert sorted(split for _, split in {(name.split("/")[1], s) for name, s in splits.items()}) == ["train", "valid"]


def test_an_archive_without_audio_names_what_it_holds(tmp_path, capsys):
    write_archive(tmp_path / "music/a.tar", [("0.npy", b"0" * 50)])
    status, printed = mert(capsys, "prepare", tmp_path / "music", tmp_path / "data")
    assert status == 2 and "only files of these kinds: .npy" in printed


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".zip"])
def test_json_files_may_lie_anywhere_and_share_only_a_key(tmp_path, capsys, suffix):
    described = {"b/1.meta.json": "A", "2.json": "B", "01. x.json": "C", "01. y.json": "D", "4.flac.json": "E"}
    members = [(name, json.dumps({"artist": artist}).encode()) for name, artist in described.items()]
    names = ["b/1.left.flac", "2.flac", "01. x.flac", "01. y.flac", "4.flac", "1.flac"]
    audio = [(name, flac(number)) for number, name in enumerate(names)]
    write_archive(tmp_path / f"music/a{suffix}", [*members[3:], *audio, *members[:3]])
    assert "1 of 6 tracks have no artist" in prepare(
        capsys, tmp_path / "music", tmp_path / "data", *SHORT, "--group-by=artist"
    )
    artists = {track.source.partition("/")[2]: track.artist for track in cataloged_tracks(tmp_path / "data", "present")}
    assert artists == dict(zip(names, [*"ABCDE", ""]))


def read_items(path):
    """The content or the problem of each member, by its name; and the archive's own item."""
    *items, end = SourceReader(store_at(path.parent), path.parent).items(SourceFile(path.name, []))
    assert len({item.source for item in items}) == len(items)
    return {item.source: item.problem or item.copy.read_bytes() for item in items}, end


NAMES = ["a.wav", "a (2).wav", "A.wav", "./a.wav", "b/a.wav", "b\\a.wav", ".cache/a.mp3", ".a.flac", "é.ogg", "a.data"]
COMPRESSIONS = {".tar": bytes, ".tar.gz": gzip.compress, ".tar.bz2": bz2.compress, ".tar.xz": lzma.compress}


def tar_bytes(folder, members):
    return write_archive(folder / "plain.tar", members).read_bytes()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", [*COMPRESSIONS, ".zip", ".parquet"])
def test_every_member_is_used_or_listed_with_its_reason(tmp_path, suffix):
    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.sampled_from([*NAMES, "in.zip", "x" * 200 + ".wav"]), min_size=1, max_size=8),
        st.integers(0, 8),
        st.integers(1, 20_000),
    )
    def check(names, first_tar, first_stream):
        members = [(name, b"fLaC" + bytes([number]) * 508 * number) for number, name in enumerate(names)]
        if suffix in COMPRESSIONS:  # two tars, one after the other, compressed in two pieces
            joined = tar_bytes(tmp_path, members[:first_tar]) + tar_bytes(tmp_path, members[first_tar:])
            pieces = map(COMPRESSIONS[suffix], (joined[:first_stream], joined[first_stream:]))
            (tmp_path / f"a{suffix}").write_bytes(b"".join(pieces))
        else:
            write_archive(tmp_path / f"a{suffix}", members)
        found, end = read_items(tmp_path / f"a{suffix}")
        assert len(found) == len(members) and not end.problem and not end.others
        for (name, content), outcome in zip(members, found.values()):
            is_refused = suffix != ".parquet" and name in (".cache/a.mp3", ".a.flac", "in.zip")
            assert isinstance(outcome, str) if is_refused else outcome == content

    check()


@pytest.mark.parametrize("suffix", [".tar.gz", ".tar.bz2", ".tar.xz"])
def test_no_noise_comes_from_a_compressed_tar_that_is_damaged_or_cut_short(tmp_path, suffix):
    rng = np.random.default_rng(0)
    members = {f"{number}.wav": rng.bytes(30_000) for number in range(4)}
    whole, used = COMPRESSIONS[suffix](tar_bytes(tmp_path, members.items())), 0
    for position in rng.integers(20, len(whole) - 20, 8).tolist():
        flipped = bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for rest in (b"", flipped, bytes(len(whole) - position)):
            (path := tmp_path / f"a{suffix}").write_bytes(whole[:position] + rest)
            found, end = read_items(path)
            read = {name.partition("/")[2]: content for name, content in found.items() if isinstance(content, bytes)}
            assert "the archive is damaged" in end.problem and read.items() <= members.items()
            used += len(read)
    assert used or suffix == ".tar.bz2"  # whose one block holds all four


@pytest.mark.parametrize("kind", ["bzip2", "lzma", "long name"])
def test_a_false_size_takes_no_memory(tmp_path, kind):
    size = 128 << 20
    if kind == "long name":
        (header := tarfile.TarInfo("././@LongLink")).type, header.size = tarfile.GNUTYPE_LONGNAME, size
        path = tmp_path / "a.tar.gz"
        path.write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(b"a" * (1 << 20)) * 129)
    else:
        with zipfile.ZipFile(path := tmp_path / "a.zip", "w", getattr(zipfile, f"ZIP_{kind.upper()}")) as archive:
            archive.writestr("a.wav", bytes(size))
        path.write_bytes(path.read_bytes().replace(struct.pack("<I", size), struct.pack("<I", 1000)))
    tracemalloc.start()
    found, end = read_items(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "the archive is damaged" in found.get("a.zip/a.wav", end.problem) and peak < 0.7 * size


def test_every_audio_file_of_a_parquet_row_is_used_or_listed(tmp_path):
    cell, columns = {"bytes": b"fLaC1", "path": None}, {}
    columns["takes"] = [[cell, cell], [], [None]]
    columns["song"] = [{"title": "a", "mix": cell}] * 3
    columns["content"], columns["embedding"] = [b"OggS2"] * 3, [b"1234"] * 3
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    found, _ = read_items(tmp_path / "a.parquet")
    assert [content for content in found.values() if isinstance(content, bytes)].count(b"fLaC1") == 5
    assert list(found.values()).count(b"OggS2") == 3 and len(found) == 10
    assert "no audio" in found["a.parquet/000001.takes"] and "no audio" in found["a.parquet/000002.takes"]


def test_a_row_group_that_expands_as_no_music_does_is_not_read(tmp_path):
    table = pyarrow.table({"audio": [bytes([number]) * (35 << 20) for number in range(4)] + [b"fLaC"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=4, compression="zstd")
    found, _ = read_items(tmp_path / "a.parquet")
    assert found.pop("a.parquet/000000 to 000003").startswith("too large") and found == {"a.parquet/000004": b"fLaC"}


@pytest.mark.parametrize("suffix", [".tar.bz2", ".tar.xz"])
def test_a_stream_that_the_decompressor_would_ignore_is_reported(tmp_path, suffix):
    streams = (COMPRESSIONS[suffix](tar_bytes(tmp_path, [("a.wav", os.urandom(200_000))])) for _ in range(2))
    (tmp_path / f"a{suffix}").write_bytes(bytes(512).join(streams))
    assert "more follows the end" in read_items(tmp_path / f"a{suffix}")[1].problem


@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_decoded_integers_are_scaled(tmp_path, capsys, dtype):
    (tmp_path / "music").mkdir()
    cell = {"array": soundfile.read(io.BytesIO(flac(1)), dtype="int16")[0].astype(dtype), "sampling_rate": 24000.0}
    pyarrow.parquet.write_table(pyarrow.table({"audio": [cell]}), tmp_path / "music/a.parquet")
    prepare(capsys, tmp_path / "music", tmp_path / "data", *SHORT)
    assert all_samples(tmp_path / "data") == samples_of(1)
