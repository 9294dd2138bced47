import numpy as np
import pytest
import soundfile
import torch

import mert_plugin
from mert_plugin.dsp.decoding import decode
from mert_plugin.encoders.loading import States
from mert_plugin.inference.embed import Embedder
from tests.helpers import assert_close, files_of, mert, tone


def test_one_file_for_each_track_mirroring_the_folders(finished_run, tmp_path, capsys):
    (tmp_path / "music/sub").mkdir(parents=True)
    for name in ("a.wav", "a.flac", "sub/b.v2.wav"):
        soundfile.write(tmp_path / "music" / name, tone(1), 24000)
    (tmp_path / "music/bad.mp3").write_text("junk")
    status, printed = mert(capsys, "embed", finished_run.folder, tmp_path / "music", "--out", tmp_path / "out")
    assert status == 1 and "bad.mp3 is unreadable" in printed
    assert sorted(files_of(tmp_path / "out")) == ["a.flac.npy", "a.wav.npy", "sub/b.v2.npy"]
    audio = torch.from_numpy(soundfile.read(tmp_path / "music/a.wav", dtype="float32")[0])
    expected = torch.cat(mert_plugin.load(finished_run.folder)(audio).hidden_states)
    assert_close(np.load(tmp_path / "out/a.wav.npy"), expected, 1e-2 if torch.cuda.is_available() else 1e-5)
    arguments = ("embed", finished_run.folder, tmp_path / "music/a.wav", "--out", tmp_path, "--pool", "--layers")
    assert mert(capsys, *arguments, "1,-1")[0] == 0
    assert_close(np.load(tmp_path / "a.npy"), np.load(tmp_path / "out/a.wav.npy")[[1, 3]].mean(axis=1))
    assert "layers 0 to 3" in mert(capsys, *arguments, "4")[1]


@pytest.mark.parametrize(("window", "overlap"), [(1, 0.4), (0.5, 0), (0.7, 0.5)])
def test_windows_join_without_gap_or_overlap(finished_run, tmp_path, window, overlap):
    """Audio that holds its own place goes through a model that returns the first sample of each frame."""
    model, longest = mert_plugin.load(finished_run.folder), []

    def places(waveform, lengths, depth):
        longest.append(waveform.shape[1])
        states = waveform.unfold(1, 400, 320)[..., :16]
        samples = torch.full((len(waveform),), waveform.shape[1]) if lengths is None else lengths
        return States((states,) * 4, states, model.framing.frames(samples))

    model.lower_states = places
    for samples in (400, 24_080, 24_081, 24_400, *np.random.default_rng(0).integers(400, 150_000, 12)):
        soundfile.write(tmp_path / "a.wav", np.arange(samples, dtype=np.float32) / 2**18, 24000, subtype="FLOAT")
        pieces = decode(tmp_path / "a.wav", 24000, Embedder(model, [0], window, overlap).array)
        assert (2**18 * pieces[0, :, 0]).tolist() == list(range(0, samples - 399, 320))
    assert max(longest) <= 24000 * window + 400


def test_two_albums_with_the_same_names_keep_both_results(finished_run, tmp_path, capsys, caplog):
    for album, pitch_hz in (("one", 300), ("two", 900)):
        (tmp_path / album).mkdir()
        soundfile.write(tmp_path / album / "01.wav", tone(0.5, frequency_hz=pitch_hz), 24000)

    def embed(album):
        arguments = ("--out", tmp_path / "out", "--layers", "-2,-1")
        assert mert(capsys, "embed", finished_run.folder, tmp_path / album, *arguments)[0] == 0
        return files_of(tmp_path / "out")

    first, both = embed("one"), embed("two")
    assert both == {"01.npy": first["01.npy"], "two/01.npy": both["two/01.npy"]} and len(set(both.values())) == 2
    assert "goes to two/01.npy" in caplog.text and np.load(tmp_path / "out/01.npy").shape[0] == 2
    (tmp_path / "one").rename(tmp_path / "renamed")
    assert embed("two") == embed("renamed") == both
