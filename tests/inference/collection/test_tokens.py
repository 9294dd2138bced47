"""`mert tokenize`."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from scipy.cluster.vq import vq

import mert_plugin
from mert_plugin.inference.folder import EmbeddingFolder
from mert_plugin.inference.tokens import read_tokenizer
from tests.core.test_outputs import Command, pause
from tests.helpers import ROOT, files_of, mert

SMALL = ("--codebooks=3", "--size=16", "--precision=fp32")


@pytest.fixture
def tokenize(capsys):
    def run(*options, model="model", audio="music", out="out", status=0):
        found, printed = mert(capsys, "tokenize", model, audio, "--out", out, *options)
        assert found == status, printed
        return printed

    return run


def assert_nearest_codes(folder, name, audio):
    """Return the error that is left after each codebook."""
    tokenizer, codes = read_tokenizer(Path(folder, "tokenizer.npz")), np.load(f"{folder}/{name}.npy")
    residual, errors = mert_plugin.load("model").embed(audio, layers=tokenizer.layer)[0] - tokenizer.mean, []
    assert codes.dtype == np.int16
    assert codes.shape == (len(tokenizer.centroids), len(residual))
    for centroids, own in zip(tokenizer.centroids, codes):
        assert np.mean(vq(residual, centroids)[0] == own) > 0.99
        errors.append(np.square(residual := residual - centroids[own]).mean())
    return errors


def test_each_frame_gets_its_nearest_codes_and_each_codebook_lowers_the_error(tokenize):
    assert "3 computed" in tokenize(*SMALL, "--layer=-1")
    assert read_tokenizer(Path("out/tokenizer.npz")).layer == 2
    first, second, third = assert_nearest_codes("out", "b", "music/b.flac")
    assert first > second > third


def test_new_music_and_a_second_collection_get_the_same_codes(tokenize, pieces):
    tokenize(*SMALL, "--layer=2")
    before = files_of(Path("out"))
    shutil.copy(pieces[4], "music/d.flac")
    assert "1 computed, 3 reused" in tokenize()
    assert before.items() < files_of(Path("out")).items()
    tokenize("--tokenizer=out", "--precision=fp32", audio="music/d.flac", out="other")
    assert files_of(Path("other")).items() < files_of(Path("out")).items()


def test_a_stored_tokenizer_of_format_1_gives_its_codes(tokenize):
    tokenize("--tokenizer", ROOT / "tests/format_4/tokens", "--precision=fp32")
    assert_nearest_codes("out", "a", "music/a.flac")


def test_what_does_not_fit_the_folder_is_refused_and_changes_nothing(tokenize, embed):
    tokenize(*SMALL)
    tokenize(*SMALL, audio="music/a.flac", out="other")
    before = files_of(Path("out"))
    assert "fitted with --size 16" in tokenize("--size=32", status=2)
    assert "fitted with --codebooks 3" in tokenize("--codebooks=2", status=2)
    assert "fitted to layer 1" in tokenize("--layer=0", status=2)
    assert "fitted to another model" in tokenize(model=ROOT / "tests/format_1/export", status=2)
    assert "another tokenizer" in tokenize("--tokenizer=other", status=2)
    assert "another --precision" in tokenize("--precision=bf16", status=2)
    assert "has no tokenizer.npz" in tokenize("--tokenizer=music", status=2)
    assert "that of `mert tokenize`" in embed(status=2)
    assert files_of(Path("out")) == before
    embed(out="vectors")
    assert "that of `mert embed`" in tokenize(*SMALL, out="vectors", status=2)


def test_a_lost_or_damaged_tokenizer_is_not_replaced_by_a_new_one(tokenize):
    tokenize(*SMALL)
    whole = (file := Path("out/tokenizer.npz")).read_bytes()
    for size in (0, 1, *np.random.default_rng(0).integers(len(whole), size=6)):
        file.write_bytes(whole[:size])
        assert "tokenizer.npz is damaged" in tokenize(status=2)
    file.unlink()
    assert "has lost its tokenizer.npz" in tokenize(status=2)


def test_too_little_audio_and_a_bad_file_are_named(tokenize):
    assert "fewer than 1024 codes" in tokenize(status=2)
    assert "--size=40000 must be at most 32768" in tokenize("--size=40000", status=2)
    Path("music/bad.wav").write_text("no audio")
    assert "bad.wav is unreadable" in tokenize(*SMALL, status=1)
    assert len(list(Path("out").glob("*.npy"))) == 3


def as_rank(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")


def test_it_continues_after_a_kill_and_splits_over_ranks(tokenize):
    words = f"tokenize model music {' '.join(SMALL)} --out"
    command = Command(f"{words} out", pause, EmbeddingFolder, "add", 1).wait_for("paused")
    os.kill(command.process.pid, signal.SIGKILL)
    assert command.status() == -9
    assert "2 computed, 1 reused" in tokenize()
    assert [rank.status() for rank in [Command(f"{words} ranks", as_rank, rank) for rank in (0, 1)]] == [0, 0]
    for name in "abc":
        assert_nearest_codes("out", name, f"music/{name}.flac")
        assert_nearest_codes("ranks", name, f"music/{name}.flac")
