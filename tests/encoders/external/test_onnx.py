"""ONNX files, against the same convolution in torch."""

import builtins
import os
import re
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mert_plugin
from mert_plugin.core.errors import UserError
from tests.encoders.external.models import noise, save_onnx
from tests.helpers import assert_close, shared


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("shape", [("batch", "n"), ("n",), ("batch", 1, "n"), (1, "n"), (2, "n")])
def test_it_gives_the_files_features(file, shape, pooled):
    expected, batch = save_onnx(file, shape=shape, pooled=pooled), noise(3, 5000)
    encoder = mert_plugin.load(file)
    assert (encoder.sample_rate, encoder.width, encoder.depth, encoder.gives_frames) == (16_000, 6, 0, not pooled)
    assert_close(encoder(batch).last_hidden_state, expected(batch))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(hop=st.integers(40, 3000), extra=st.integers(0, 2000), centred=st.booleans())
@example(hop=16_000, extra=32_000, centred=False)
def test_the_frame_times_are_measured(tmp_path_factory, hop, extra, centred):
    file, window = tmp_path_factory.mktemp("onnx") / "model.onnx", 2 * ((hop + extra + 1) // 2)
    save_onnx(file, window, hop, pad=window // 2 * centred)
    framing = mert_plugin.load(file).framing
    assert (framing.hop_samples, framing.first_middle) == (hop, 0 if centred else window / 2)


def test_the_metadata_can_correct_the_first_frames_time(file):
    save_onnx(file, metadata={"sample_rate": "16000", "first_frame_sample": "30"})
    assert mert_plugin.load(file).framing.first_middle == 30


def test_padding_does_not_change_a_clips_vector(file):
    expected, batch = save_onnx(file, pooled=True), noise(2, 5000)
    assert_close(mert_plugin.load(file)(batch, [2000, 5000]).last_hidden_state[:1], expected(batch[:1, :2000]))


def test_a_clip_too_short_for_the_model_is_padded(file):
    expected, clip = save_onnx(file, pooled=True), noise(1, 150)
    assert_close(mert_plugin.load(file)(clip).last_hidden_state, expected(F.pad(clip, (0, 450))))


def test_a_model_of_fixed_length_takes_any_length(file):
    metadata = {"sample_rate": "16000", "hop_samples": "160"}
    expected, clip = save_onnx(file, shape=("batch", 2000), metadata=metadata), noise(1, 7777)
    assert_close(mert_plugin.load(file)(clip).last_hidden_state, expected(clip))


@pytest.mark.parametrize("apart", [False, True])
def test_the_identity_follows_the_weights(tmp_path, apart):
    identities = []
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        (tmp_path / folder).mkdir()
        save_onnx(tmp_path / folder / "model.onnx", seed=seed, apart=apart)
        identities.append(mert_plugin.load(tmp_path / folder / "model.onnx").identity)
    assert identities[0] == identities[1] != identities[2]


@pytest.mark.parametrize("metadata", [{}, {"sample_rate": "16 kHz"}])
def test_the_fix_for_a_missing_sample_rate_works(file, metadata):
    save_onnx(file, metadata=metadata, apart=True)
    with pytest.raises(UserError, match=f"{re.escape(str(file))} has .*sample_rate") as refusal:
        mert_plugin.load(file)
    exec(str(refusal.value).partition("in Python: ")[2], {"onnx": onnx, "FILE": file})
    assert torch.is_tensor(mert_plugin.load(file)(noise(800)).last_hidden_state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: None, "There is no file"),
        (lambda file: file.write_bytes(b""), "not an ONNX file"),
        (lambda file: file.write_text("path,genre\n"), "not an ONNX file"),
        (lambda file: save_onnx(file, channels_first=True), r"not \[frames, width\]"),
        (lambda file: save_onnx(file, shape=("batch", 2000)), "has no hop_samples"),
        (lambda file: save_onnx(file, shape=("batch", "mels", "n")), "does not take a waveform"),
        (lambda file: (save_onnx(file, apart=True), file.with_name("weights.data").unlink()), "weights.data"),
    ],
)
def test_a_faulty_file_is_refused(file, make, message):
    make(file)
    with pytest.raises(UserError, match=message):
        mert_plugin.load(file)


def test_telemetry_is_off_before_the_runtime_is_imported(file, monkeypatch):
    save_onnx(file)
    seen, real_import = [], builtins.__import__

    def noting_import(name, *rest, **options):
        if name == "onnxruntime":
            seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        return real_import(name, *rest, **options)

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(builtins, "__import__", noting_import)
    mert_plugin.load(file)
    assert seen[0] == "1"


def test_a_missing_runtime_names_the_extra(file, monkeypatch):
    save_onnx(file)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=re.escape('pip install ".[onnx]"')):
        mert_plugin.load(file)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"layers_output": "x4"}, "no such output of the shape"),
        ({"hop_samples": "320", "window_samples": "400"}, "gives 98 frames .* would give 49"),
        ({"hop_samples": "0", "window_samples": "400"}, "hop_samples='0'"),
    ],
)
def test_metadata_that_contradicts_the_graph_is_refused(file, stated, message):
    save_onnx(file, metadata={"sample_rate": "16000", **stated})
    with pytest.raises(UserError, match=message):
        mert_plugin.load(file)


def test_a_model_that_takes_at_most_ten_seconds_takes_any_length():
    model = mert_plugin.load(shared("inputs") / "onnx_length_limit/model.onnx")
    assert model.longest_samples / model.sample_rate == pytest.approx(10.24, abs=0.04)
    for samples in (3 * model.sample_rate, 25 * model.sample_rate):
        assert model.states(torch.zeros(1, samples)).layers[-1].shape[1] == model.framing.frames(samples)
