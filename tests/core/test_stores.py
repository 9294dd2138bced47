"""Every kind of store behaves alike, and a remote one outlasts its server's faults."""

import functools
import http.server
import io
import math
import multiprocessing
import threading
import uuid
import zipfile
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.core import stores
from mert_plugin.core.errors import UserError
from mert_plugin.core.stores import Outage, StorageError, store_at
from mert_plugin.core.urls import location
from tests.helpers import web_server
from tests.s3 import FAULTS, SECRET

CONTENT = bytes(range(256)) * 40


@pytest.fixture(params=["local", "fsspec", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return store_at(request.getfixturevalue("s3").url())
    return store_at(tmp_path / "new" if request.param == "local" else f"memory://{uuid.uuid4().hex}")


@pytest.fixture
def remote(s3):
    store = store_at(s3.url())
    store.write("a", CONTENT)
    return store


def test_a_range_is_read_exactly(store):
    store.write("a b/é.bin", CONTENT)
    assert store.read("a b/é.bin", 300, 7) == CONTENT[300:307]
    assert store.read("a b/é.bin", 10_000) == CONTENT[10_000:]
    assert store.read("a b/é.bin") == CONTENT


@pytest.mark.parametrize("start", [len(CONTENT) - 2, len(CONTENT) + 2])
def test_a_range_past_the_end_is_an_error(store, start):
    store.write("a", CONTENT)
    with pytest.raises(EOFError):
        store.read("a", start, 3)


def test_a_listing_has_the_files_of_that_folder_at_any_depth(store, tmp_path):
    (tmp_path / "file").write_bytes(b"12345")
    for name, content in {"a/b/c": b"1", "a/d": tmp_path / "file", "ab": b""}.items():
        store.write(name, content)
    assert sorted((entry.name, entry.size) for entry in store.list("a")) == [("a/b/c", 1), ("a/d", 5)]
    assert len(list(store.list())) == 3
    assert list(store.list("none")) == []


def test_a_deleted_file_is_missing(store):
    store.write("a", CONTENT)
    store.delete("a")
    store.delete("a")
    assert store.stat("a") is None
    with pytest.raises(FileNotFoundError):
        store.read("a", 1, 1)


def test_only_the_first_writer_creates_a_file(store):
    assert store.create("x/a", b"first")
    assert not store.create("x/a", b"second")
    assert store.read("x/a") == b"first"


def test_an_opened_file_can_be_read_as_an_archive(store):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("member", CONTENT)
    store.write("a.zip", content.getvalue())
    with store.open("a.zip") as file:
        assert zipfile.ZipFile(file).read("member") == CONTENT


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_read_is_tried_again(s3, remote, fault):
    s3.proxy.faults, s3.proxy.fail_next = [fault], 3
    assert remote.read("a", 5, 5000) == CONTENT[5:5005]
    assert s3.proxy.failures == 3


def test_a_writer_whose_answer_was_lost_still_learns_that_it_was_first(s3, remote, monkeypatch):
    def stat_then_lose_an_answer(name):
        s3.proxy.faults, s3.proxy.fail_next = ["reset"], 1

    monkeypatch.setattr(remote, "stat", stat_then_lose_an_answer)
    assert remote.create("b", b"mine")
    assert s3.proxy.failures == 1


def test_an_outage_names_the_file_and_the_cause(s3, remote, monkeypatch):
    waits = []  # time passes only while the store waits
    monkeypatch.setattr(stores, "time", SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append))
    monkeypatch.setattr(stores._jitter, "uniform", lambda low, high: high)
    monkeypatch.setenv("MERT_STORAGE_PATIENCE", "0.5")
    s3.proxy.faults, s3.proxy.fail_next = ["throttle"], math.inf
    with pytest.raises(Outage, match=rf"{remote.location}/a: .*503 \(SlowDown\)"):
        remote.read("a", 0, 10)
    assert waits == pytest.approx([0.05, 0.1, 0.2, 0.15])
    assert s3.proxy.failures == 5


def test_an_upload_that_fails_after_a_long_time_is_tried_again(s3, remote, monkeypatch):
    monkeypatch.setattr(stores, "time", SimpleNamespace(monotonic=lambda: 600 * s3.proxy.requests, sleep=float))
    s3.proxy.faults, s3.proxy.fail_next = ["error"], 3
    remote.write("b", CONTENT)
    assert s3.proxy.failures == 3 and remote.read("b") == CONTENT


def test_a_server_without_conditional_writes_creates_a_file_once(s3, remote):
    s3.proxy.refuses_conditions = True
    assert remote.create("b", b"first") and not remote.create("b", b"second")
    assert s3.proxy.failures == 1 and remote.read("b") == b"first"


@pytest.mark.parametrize(
    ("bucket", "start"),
    [
        ("music", "https://music.s3.af-south-1.amazonaws.com/"),
        ("my.music", "https://s3.af-south-1.amazonaws.com/my.music/"),
    ],
)
def test_a_url_is_signed_for_the_regions_own_endpoint(s3, monkeypatch, bucket, start):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # signing sends nothing
    monkeypatch.setenv("AWS_DEFAULT_REGION", "af-south-1")
    assert store_at(f"s3://{bucket}/{uuid.uuid4().hex}")._sign("a").startswith(start)


def test_without_keys_a_public_bucket_is_read_and_another_asks_for_them(s3, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(StorageError, match=r"no keys were found.*AWS_ACCESS_KEY_ID"):
        list(store_at(s3.url()).list())
    (tmp_path / "public/music").mkdir(parents=True)
    (tmp_path / "public/music/a").write_bytes(CONTENT)
    with web_server(tmp_path) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert store_at("s3://public/music").read("a", 5, 9) == CONTENT[5:14]


@pytest.mark.parametrize("failures", [2, math.inf])
def test_a_listing_is_whole_or_fails(tmp_path, monkeypatch, failures):
    names, failed = ["a/1", "b/c d/2", "b/3", "4"], []
    for name in names:
        store_at(tmp_path).write(name, b"")
    monkeypatch.setenv("MERT_STORAGE_PATIENCE", "0.3" if failures > 2 else "60")
    server = web_server(tmp_path, lambda path: path == "/b/" and len(failed) < failures and not failed.append(1))
    with server as url, pytest.raises(Outage) if failures > 2 else nullcontext():
        assert sorted(entry.name for entry in store_at(url).list()) == sorted(names)
    assert len(failed) >= 2


def test_a_file_system_that_reads_ahead_fetches_only_the_range():
    fetched = []

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return CONTENT[start:end]

    class Hub(fsspec.AbstractFileSystem):  # built like that of hf://
        protocol = "hub"

        def _open(self, path, **options):
            return File(self, path, size=len(CONTENT), **options)

    fsspec.register_implementation("hub", Hub, clobber=True)
    assert store_at("hub://a").read("b", 100, 200) == CONTENT[100:300] and fetched == [200]


def test_a_wrong_key_is_reported_at_once_and_not_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-" + SECRET)
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as caught:
        list(store_at(s3.url()).list())
    assert SECRET not in str(caught.value)
    assert s3.proxy.requests == 1


def test_a_range_takes_one_request_that_is_signed_for_the_buckets_region(s3, remote):
    s3.proxy.region = "eu-west-3"
    list(remote.list())
    s3.proxy.reset()
    assert remote.read("a", 7, 9) == CONTENT[7:16]
    assert s3.proxy.requests == 1
    assert b"%2Feu-west-3%2Fs3" in s3.proxy.last_request


def test_a_store_serves_a_parent_and_its_forks_at_the_same_time(remote):
    def read(start):
        for _ in range(20):
            assert remote.read("a", start, 100) == CONTENT[start : start + 100]

    read(0)
    children = [multiprocessing.get_context("fork").Process(target=read, args=(start,)) for start in (1, 2)]
    for child in children:
        child.start()
    read(3)
    for child in children:
        child.join(30)
    assert [child.exitcode for child in children] == [0, 0]


def test_a_web_server_without_ranges_gives_whole_files_and_refuses_parts(tmp_path):
    (tmp_path / "a b.bin").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store = store_at(f"http://127.0.0.1:{server.server_port}")
        try:
            assert [(entry.name, entry.size) for entry in store.list()] == [("a b.bin", len(CONTENT))]
            assert store.read("a b.bin") == CONTENT
            assert store.stat("none") is None
            with pytest.raises(StorageError, match="ranged reads"):
                store.read("a b.bin", 5, 5)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@b/c", "s3://id:hun/hunter2@b/c", "https://h/c?X-Amz-Signature=hunter2"]
)
def test_a_url_with_a_key_is_refused_without_repeating_it(url):
    with pytest.raises(UserError, match="usual variables") as caught:
        location(url)
    assert "hunter2" not in str(caught.value)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab/:@?. 1\n", max_size=12))
def test_a_url_is_refused_or_reads_back_as_itself(rest):
    with suppress(UserError):
        url = location(f"s3://{rest}")
        assert str(url) == f"s3://{rest.rstrip('/')}"
