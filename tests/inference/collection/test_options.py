"""What `mert embed` and `Model.embed` take and give: precisions, types, pooling, and the forms of a track."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import mert_plugin
from mert_plugin.inference.tracks import Means, WindowOutput
from tests.helpers import assert_close, files_of, mert
from tests.inference.fine_tuned import saved_fine_tuned


def test_a_folder_keeps_the_precision_with_which_it_began(embed, pieces):
    embed("--precision=bf16", audio="music/a.flac")
    assert "2 computed, 1 reused" in embed()
    embed("--precision=bf16", out="bf16")
    embed("--precision=fp32", out="fp32")
    later, half, exact = (np.load(f"{folder}/c.npy") for folder in ("out", "bf16", "fp32"))
    assert np.abs(later - half).mean() < 0.2 * np.abs(later - exact).mean()
    assert "was begun with another --precision" in embed("--precision=fp32", status=2)


@pytest.mark.parametrize("option", ["--precision=bf16", "--dtype=float16", "--pool-seconds=1"])
def test_a_folder_without_these_settings_in_its_record_has_the_defaults(embed, option):
    embed("--precision=fp32")
    record = json.loads((file := Path("out/.mert.embed.json")).read_text())
    for name in ("--precision", "--dtype", "--pool-seconds"):
        del record["settings"][name]
    file.write_text(json.dumps(record))
    assert f"was begun with another {option.partition('=')[0]}" in embed(option, status=2)
    assert "0 computed, 3 reused" in embed()


def test_a_file_of_predictions_keeps_its_precision_too(capsys):
    def predicted(out, *words):
        status, printed = mert(capsys, "predict", "tuned.pt", *words, "--out", out)
        return Path(out).read_text() if status == 0 else printed

    saved_fine_tuned(Path("tuned.pt"), "regression")
    first = predicted("half.csv", "music/a.flac", "--precision=bf16")
    assert first != predicted("exact.csv", "music/a.flac", "--precision=fp32")
    assert predicted("half.csv", "music").startswith(first)
    assert "another checkpoint or precision" in predicted("half.csv", "music/a.flac", "--precision=fp32")


@pytest.mark.parametrize("pooling", [[], ["--pool"], ["--pool-seconds=3"]])
def test_float16_files_are_the_rounded_float32_ones_and_can_be_searched(embed, capsys, pooling):
    embed(*pooling, out="exact")
    embed(*pooling, "--dtype=float16")
    half = np.load("out/a.npy")
    assert half.dtype == np.float16
    assert_close(half.astype(np.float32), np.load("exact/a.npy"), 1e-3)
    status, printed = mert(capsys, "similar", "out", "music/a.flac")
    assert status == 0
    assert "b.flac" in printed


def test_states_that_float16_cannot_hold_are_refused(embed, monkeypatch):
    monkeypatch.setattr("mert_plugin.inference.embed.every_frame", lambda states: 1e6 * states)
    assert "too large for float16" in embed("--dtype=float16", status=2)
    assert not files_of(Path("out"))


def test_pool_seconds_gives_the_mean_of_each_stretch(embed):
    embed("--window=2", "--overlap=0.4", "--precision=fp32", out="frames")
    embed("--window=2", "--overlap=0.4", "--precision=fp32", "--pool-seconds=3")
    expected = np.stack([part.mean(axis=1) for part in np.split(np.load("frames/a.npy"), [75, 150], axis=1)], axis=1)
    assert_close(np.load("out/a.npy"), expected)
    assert_close(mert_plugin.load("model").embed("music/a.flac", window=2, overlap=0.4, pool_seconds=3), expected)


@pytest.mark.parametrize("seed", range(10))
def test_stretches_neither_drift_nor_depend_on_the_pieces(seed):
    rng = np.random.default_rng(seed)
    halves, frames = rng.integers(2, 80), np.arange(count := rng.integers(1, 900), dtype=np.float32)
    means = Means(halves / 2)
    for piece in np.split(frames, np.unique(rng.integers(count, size=9))):
        means.add(WindowOutput(piece[None, :, None], len(piece)))
    places = 2 * np.arange(count) // halves
    assert_close(means.finish()[0, :, 0], np.bincount(places, frames) / np.bincount(places), 1e-6)


@pytest.mark.parametrize("seconds", ["0", "0.01", "-1", "nan", "inf"])
def test_a_stretch_must_hold_a_frame(embed, seconds):
    assert "at least this model's frame, 0.04 seconds" in embed(f"--pool-seconds={seconds}", status=2)


def test_every_form_of_a_track_gives_the_same(tmp_path):
    model, (samples, rate_hz), data = (
        mert_plugin.load("model"),
        soundfile.read("music/a.flac"),
        Path("music/a.flac").read_bytes(),
    )
    with open("music/a.flac", "rb") as file:
        forms = [
            *(data, io.BytesIO(data), file, samples),
            {"array": samples, "sampling_rate": rate_hz, "path": "gone.flac"},
            {"bytes": data, "path": "gone.flac"},
            {"bytes": None, "path": "music/a.flac"},
        ]
        *same, other = model.embed([*forms, "music/b.flac"], rate_hz, pool=True)
    for found in (*same, model.embed(data, pool=True)):
        assert_close(found, model.embed("music/a.flac", pool=True))
    assert_close(other, model.embed("music/b.flac", pool=True))
    assert model.embed([]) == []


@pytest.mark.parametrize("kind", ["MP3", "OGG", "WAV"])
def test_bytes_need_no_file_name_to_be_decoded(kind):
    soundfile.write(file := Path(f"a.{kind.lower()}"), *soundfile.read("music/a.flac"))
    assert np.array_equal(*map(mert_plugin.load("model").embed, (file, file.read_bytes())))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"no audio", "The audio at index 1 is unreadable"),
        (io.StringIO(""), "at index 1 was opened as text"),
        ({"audio": 1}, "at index 1 needs `array`"),
        ({"array": np.zeros(9000)}, "sample rate"),
        ({"array": np.zeros(9), "sampling_rate": 24000}, "The array at index 1 is too short"),
    ],
)
def test_a_bad_track_of_a_list_is_named(bad, message):
    with pytest.raises(mert_plugin.AudioError, match=message):
        mert_plugin.load("model").embed(["music/a.flac", bad])
