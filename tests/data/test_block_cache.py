"""The cache of a node: always right, and never larger than its limit."""

import multiprocessing
import os
from types import SimpleNamespace

import numpy as np
import pytest

from mert_plugin.core.stores import store_at
from mert_plugin.data.caches import BlockCache, CachedStore

CONTENT = np.random.default_rng(0).bytes(3_000_001)
LIMIT_BYTES = 1_000_000


@pytest.fixture
def store(tmp_path):
    (store := store_at(tmp_path / "store")).write("file", CONTENT)
    return store


def read_at_random(store, folder, seed=0, limit_bytes=LIMIT_BYTES):
    cached, rng = CachedStore(store, BlockCache(folder, limit_bytes), {}), np.random.default_rng(seed)
    for start in [*rng.integers(len(CONTENT), size=200).tolist(), len(CONTENT) - 1]:
        length = min(int(rng.integers(60_000)), len(CONTENT) - start)
        assert cached.read("file", start, length) == CONTENT[start : start + length]


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_processes_that_share_a_full_cache_read_the_right_bytes_within_its_limit(store, tmp_path):
    fork = multiprocessing.get_context("fork")
    readers = [fork.Process(target=read_at_random, args=(store, tmp_path / "cache", seed)) for seed in range(3)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0, 0]
    assert LIMIT_BYTES / 2 < size_of(tmp_path / "cache") <= LIMIT_BYTES


def test_half_written_blocks_are_fetched_again(store, tmp_path):
    read_at_random(store, tmp_path / "cache")
    (file,) = (tmp_path / "cache").iterdir()
    content = np.fromfile(file, np.uint8)
    content[20_000::5000] ^= 1
    content[: len(content) * 3 // 4].tofile(file)
    read_at_random(store, tmp_path / "cache")


def test_a_lower_limit_frees_the_space_and_spares_other_files(store, tmp_path):
    read_at_random(store, tmp_path / "cache", limit_bytes=5 * LIMIT_BYTES)
    (tmp_path / "cache" / "notes.cache").touch()
    read_at_random(store, tmp_path / "cache")
    assert size_of(tmp_path / "cache") <= LIMIT_BYTES
    assert (tmp_path / "cache" / "notes.cache").exists()


def test_a_nearly_full_disk_is_left_alone(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "fstatvfs", lambda file: SimpleNamespace(f_bavail=1, f_blocks=100, f_frsize=4096))
    read_at_random(store, tmp_path / "cache")
    assert size_of(tmp_path / "cache") == 0
    assert caplog.text.count("nearly full") == 1


def test_a_cache_in_use_outlives_a_run_with_another_limit(tmp_path):
    (first := BlockCache(tmp_path, LIMIT_BYTES)).put(b"k" * 10, b"kept")
    BlockCache(tmp_path, 2 * LIMIT_BYTES)
    assert BlockCache(tmp_path, LIMIT_BYTES).get(b"k" * 10) == first.get(b"k" * 10) == b"kept"
