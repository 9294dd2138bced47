"""`scripts/check_harnesses` runs HEAR's and X-ARES's own checks."""

import re
import subprocess
import sys

import pytest
import soxr
import torch
import transformers
import yaml

import mert_plugin
from mert_plugin import hear
from mert_plugin.core.errors import UserError
from mert_plugin.encoders import family_of
from mert_plugin.harnesses import MarbleEncoder, XaresEncoder
from tests.helpers import ROOT, assert_close, micro_options


def test_hear_embeds_audio_of_any_length_at_the_right_times(finished_run):
    model, audio = hear.load_model(str(finished_run.folder), layer=0), 0.1 * torch.randn(2, 48_000 * 21)
    embeddings, times_ms = hear.get_timestamp_embeddings(audio, model)
    assert embeddings.shape == (2, 21 * 75 - 1, model.timestamp_embedding_size) and times_ms.shape == (2, 21 * 75 - 1)
    assert_close(times_ms[1], (320 * torch.arange(21 * 75 - 1) + 200) / 24, 1e-6)
    short = audio[:, :48_000]
    expected = mert_plugin.load(finished_run.folder)([soxr.resample(clip.numpy(), 48_000, 24_000) for clip in short])
    assert_close(hear.get_scene_embeddings(short, model), expected.hidden_states[0].mean(dim=1), 1e-3)
    assert hear.get_scene_embeddings(audio[:, :100], model).shape == (2, 16)


def test_marble_gets_every_layer_and_xares_their_mean(finished_run, monkeypatch):
    monkeypatch.setenv("MERT_CHECKPOINT", str(finished_run.folder))
    audio, marble = 0.1 * torch.randn(2, 9000), MarbleEncoder().train()
    layers = torch.stack(marble(audio[:, None]))
    assert torch.equal(
        layers, torch.stack(mert_plugin.load(finished_run.folder).requires_grad_(False)(audio).hidden_states)
    )
    assert not layers.requires_grad and MarbleEncoder(frozen=False)(audio)[-1].requires_grad
    assert_close(XaresEncoder()(audio), torch.nn.functional.layer_norm(layers, (16,)).mean(dim=0))


def test_marble_refuses_audio_that_its_extractor_has_normalised(fast_run):
    encoder, audio = MarbleEncoder(str(fast_run.folder)), 0.05 * torch.randn(2, 24000)
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=24000, do_normalize=True)
    with pytest.raises(UserError, match="audio_transforms"):
        encoder(extractor(list(audio.numpy()), sampling_rate=24000, return_tensors="pt").input_values)
    square_wave = torch.tensor([1.0, -1.0]).repeat(1, 12000)
    for healthy in (square_wave, torch.zeros(1, 24000), audio):
        assert encoder(healthy)[-1].isfinite().all()


def values_of(tree, *names):
    if isinstance(tree, list):
        return {value for each in tree for value in values_of(each, *names)}
    if not isinstance(tree, dict):
        return set()
    return {tree[name] for name in names if name in tree} | values_of(list(tree.values()), *names)


def test_the_marble_config_fits_mert_fast_95m(fast_run, monkeypatch):
    config = yaml.safe_load((ROOT / "examples/marble_beats.yaml").read_text())
    family = family_of(micro_options("MERT_fast_95M"), 24000)
    assert values_of(config, "fps", "label_fps", "label_freq") == {family.framing.rate_hz}
    assert values_of(config, "hidden_size", "in_dim") == {family.width}
    assert values_of(config, "num_layers") == {family.layers + 1}
    assert "audio_transforms" not in config["data"]["init_args"]

    monkeypatch.setenv("MERT_CHECKPOINT", str(fast_run.folder))
    entry = config["model"]["init_args"]["encoder"]
    assert entry["class_path"] == f"{MarbleEncoder.__module__}.{MarbleEncoder.__name__}"
    encoder = MarbleEncoder(**entry["init_args"])
    (seconds,), (slack,) = values_of(config, "clip_seconds"), values_of(config, "time_dim_mismatch_tol")
    assert values_of(config, "sample_rate") == {encoder.sampling_rate}
    with torch.autocast("cpu", torch.bfloat16):
        layers = torch.stack(encoder(0.1 * torch.randn(2, 1, seconds * encoder.sampling_rate)), dim=1)
    assert abs(layers.shape[2] - seconds * family.framing.rate_hz) <= slack


def test_a_marble_encoder_that_is_not_frozen_starts_in_training_mode(fast_run):
    modes = [MarbleEncoder(str(fast_run.folder), frozen).model.training for frozen in (True, False)]
    assert modes == [False, True]


def test_marble_needs_only_the_packages_that_the_manual_installs():
    line = re.search(r"pip install (safetensors.*)", (ROOT / "docs/how-to/evaluate.md").read_text())[1]
    installed = re.findall(r"[A-Za-z][\w-]+", line)
    required = re.findall(r"^    ([\w-]+)", (ROOT / "setup.cfg").read_text().split("[options.packages")[0], re.M)
    modules = {"scikit-learn": "sklearn", "python-dotenv": "dotenv", "PyYAML": "yaml"}
    absent = {modules.get(name, name.replace("-", "_")) for name in {*required} - {*installed, "torch", "numpy"}}
    assert {"fairseq", "av"} <= absent
    code = (
        f"import sys, torch; sys.modules.update(dict.fromkeys({[*absent, 'transformers', 'hydra']}))\n"
        "from mert_plugin.harnesses import MarbleEncoder\n"
        "print(len(MarbleEncoder(sys.argv[1])(torch.zeros(1, 1, 24000))))"
    )
    export = ROOT / "tests/format_2/fast_export"
    assert subprocess.check_output([sys.executable, "-c", code, export], text=True) == "3\n"
