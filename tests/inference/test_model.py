"""The Python API, against what the commands write."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mert_plugin
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders import external
from mert_plugin.encoders.external import ExternalEncoder, register_loader
from mert_plugin.encoders.loading import load_encoder
from tests.encoders.external.models import save_onnx
from tests.helpers import assert_close, mert, tone
from tests.inference.test_export import saved

RATE_HZ = 44100
DTYPES = ["f2", ">f4", ">i2", "u2", "i8", "?", "c8"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model") / "model.pt", layer_norm_first=True)


@pytest.fixture(scope="module")
def model(checkpoint):
    return mert_plugin.load(checkpoint)


@pytest.fixture(scope="module")
def song(tmp_path_factory):
    """A stereo file that is longer than a window. Its channels would cancel in a plain mean."""
    left = 0.5 * synthesise(np.random.default_rng(0), 22)
    soundfile.write(path := tmp_path_factory.mktemp("song") / "a.flac", np.stack([left, -0.9 * left], 1), RATE_HZ)
    return path


def written(capsys, source, song, folder, *flags):
    status, printed = mert(capsys, "embed", source, song, "--out", folder, *flags)
    assert status == 0, printed
    return np.load(folder / "a.npy")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--pool"], {"pool": True}),
        (["--layers=2,-1", "--window=3", "--overlap=1"], {"layers": [2, -1], "window": 3, "overlap": 1}),
        (["--layers=1"], {"layers": 1}),
    ],
    ids=str,
)
def test_embed_gives_what_the_command_writes(checkpoint, model, song, tmp_path, capsys, flags, options):
    embedded = model.embed(str(song), **options)
    assert embedded.dtype == np.float32
    assert_close(embedded, written(capsys, checkpoint, song, tmp_path, *flags), 1e-5)


@pytest.mark.parametrize("pooled", [False, True])
def test_other_peoples_models_embed_too(song, tmp_path, capsys, pooled):
    save_onnx(file := tmp_path / "model.onnx", pooled=pooled)
    expected = written(capsys, file, song, tmp_path / "out")
    assert_close(mert_plugin.load(file).embed(*soundfile.read(song)), expected, 1e-5)
    assert_close(mert_plugin.load(file)(song).last_hidden_state, expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "int16"])
@pytest.mark.parametrize("layout", [np.asarray, lambda x: torch.from_numpy(x.T.copy())], ids=["columns", "tensor rows"])
def test_an_array_gives_what_its_file_gives(model, song, tmp_path, dtype, layout):
    soundfile.write(file := tmp_path / "start.flac", *soundfile.read(song, frames=2 * RATE_HZ))
    samples, rate_hz = soundfile.read(file, dtype=dtype)
    assert_close(model.embed(layout(samples), sample_rate=rate_hz, pool=True), model.embed(file, pool=True), 1e-6)


def test_unsigned_pcm_gives_what_its_file_gives(model, tmp_path):
    samples = (128 + 100 * tone(1)).astype(np.uint8)
    soundfile.write(tmp_path / "a.wav", (samples.astype(np.int16) - 128) * 256, 8000, "PCM_U8")
    assert_close(model.embed(samples, 8000), model.embed(tmp_path / "a.wav"), 1e-6)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 9, 450]), max_size=2), st.sampled_from(DTYPES))
def test_any_array_is_embedded_or_refused_with_a_message(model, shape, dtype):
    try:
        embedded = model.embed(np.ones(shape, dtype), 24000)
    except mert_plugin.AudioError:
        return
    assert embedded.shape == (4, 1, 16)


@pytest.mark.parametrize(
    ("audio", "rate_hz", "message"),
    [
        (tone(1), None, "sample_rate=24000 if"),
        (tone(1), 44.1, "whole number of Hz"),
        (np.zeros((4, 9000)), 24000, "not clearly one track"),
        (np.ones(9000, np.int64), 24000, "no usual full scale"),
        ((32767 * tone(1)).astype(np.int32), 24000, "Divide them"),
        (32767 * tone(1), 24000, "dividing by 32768"),
        (np.full(9000, np.nan), 24000, "NaN"),
        (tone(0.01), 24000, "too short"),
        (tone(1).tolist(), 24000, "samples as a NumPy array"),
        ("missing.flac", None, r"missing\.flac is missing"),
        (__file__, None, r"test_model\.py is unreadable"),
        ("a.flac", 44100, "Leave out sample_rate"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_unclear_audio_is_refused_with_the_fix(model, audio, rate_hz, message):
    with pytest.raises(mert_plugin.AudioError, match=message):
        model.embed(audio, rate_hz)


def test_a_damaged_file_is_embedded_with_a_warning(model, song, tmp_path):
    (cut := tmp_path / "cut.flac").write_bytes(song.read_bytes()[:100_000])
    with pytest.warns(UserWarning, match=r"cut\.flac is damaged"):
        assert 0 < model.embed(cut).shape[1] < 400


def test_calling_the_model_on_a_file_gives_the_states_of_its_samples(model, tmp_path):
    clips = [tone(1), tone(0.5, frequency_hz=900)]
    for number, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{number}.wav", clip, 24000, "FLOAT")
    states, expected = model([str(tmp_path / "0.wav"), tmp_path / "1.wav"]), model(clips)
    assert_close(torch.stack(states.hidden_states), torch.stack(expected.hidden_states))
    assert_close(states.last_hidden_state, expected.last_hidden_state)
    assert states.frames.tolist() == expected.frames.tolist()


def test_calling_the_model_on_a_long_file_gives_the_layers_of_embed(model, song):
    assert_close(torch.cat(model(song).layers), model.embed(song), 1e-6)


def test_embed_has_no_dropout_in_a_model_that_is_being_trained(model):
    training = copy.deepcopy(model).train()
    assert np.array_equal(training.embed(tone(1), 24000), model.embed(tone(1), 24000))
    assert all(module.training for module in training.modules())


def test_a_model_has_its_encoders_state_dict(checkpoint, model):
    assert model.state_dict().keys() == load_encoder(checkpoint).state_dict().keys()


def test_a_model_can_be_pickled(model):
    assert np.array_equal(pickle.loads(pickle.dumps(model)).embed(tone(1), 24000), model.embed(tone(1), 24000))


def test_a_submodule_that_a_method_would_hide_is_named(monkeypatch):
    monkeypatch.setattr(external, "_LOADERS", {})
    (encoder := ExternalEncoder(Framing(8000, 80, 80), width=3)).embed = torch.nn.Linear(80, 3)
    register_loader("mine")(lambda name: encoder)
    with pytest.raises(mert_plugin.UserError, match=r"ExternalEncoder\.embed .* Rename it"):
        mert_plugin.load("mine:a")


def test_the_package_exports_the_types_of_its_results(model):
    assert all(hasattr(mert_plugin, name) for name in mert_plugin.__all__)
    assert isinstance(model, mert_plugin.Model)
    assert isinstance(model(tone(1)), mert_plugin.States)


def test_importing_the_package_imports_neither_torch_nor_numpy():
    code = "import sys; from mert_plugin import UserError, load; print({'torch', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
