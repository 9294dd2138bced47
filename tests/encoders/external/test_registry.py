"""A user_dir's loaders."""

import numpy as np
import pytest
import torch

import mert_plugin
from mert_plugin.core.commands import import_user_dir
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders import external
from mert_plugin.encoders.external import ExternalEncoder, register_loader
from tests.encoders.external.models import noise
from tests.helpers import assert_close, mert

LOADER = """
import torch
from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders.external import ExternalEncoder, register_loader

@register_loader("mine")
class Mine(ExternalEncoder):
    def __init__(self, name):
        super().__init__(Framing(24_000, 960, 1025, 1025), width=4, depth=1)
        torch.manual_seed(len(name))
        self.conv = torch.nn.Conv1d(1025, 4, 3, stride=4, padding=1)

    def encode(self, x):
        spectrum = torch.stft(x, 2048, 240, window=torch.hann_window(2048), return_complex=True).abs()[..., :-1]
        return (frames := self.conv(spectrum).mT), frames.tanh()
"""


@pytest.fixture(scope="session")
def mine(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("code") / "my_loader").mkdir()
    (folder / "__init__.py").write_text(LOADER)
    import_user_dir(folder)
    return folder


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(external, "_LOADERS", {})


@pytest.mark.parametrize("samples", [1025, 1985, 24_000])
def test_a_loader_gives_its_models_layers(mine, samples):
    clip = noise(1, samples)
    layers = torch.cat(mert_plugin.load("mine:a/b")(clip).layers)
    expected = torch.cat(mert_plugin.load("mine:a/b").encode(clip))
    assert expected.shape[1] - layers.shape[1] in (0, 1)
    assert_close(layers, expected[:, : layers.shape[1]])


def test_a_command_takes_a_prefixed_name(mine, tones, tmp_path, capsys):
    status, printed = mert(capsys, "embed", "mine:a/b", tones / "0.wav", "--out", tmp_path, "--user-dir", mine)
    assert status == 0, printed
    assert np.load(tmp_path / "0.npy").shape == (2, 12, 4)


def test_the_identity_follows_the_weights(mine):
    assert (
        mert_plugin.load("mine:a").identity
        == mert_plugin.load("mine:b").identity
        != mert_plugin.load("mine:cc").identity
    )


def test_an_unknown_prefix_points_to_the_user_dir(own_registry):
    with pytest.raises(UserError, match=r"no loader is registered for the prefix mine.*--user-dir"):
        mert_plugin.load("mine:a/b")


def test_a_path_with_a_colon_stays_a_path(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "take:2").symlink_to(stock("whisper").folder)
    assert mert_plugin.load("take:2").identity == stock("whisper").encoder.identity


def test_a_model_without_visible_weights_must_state_its_identity(own_registry):
    register_loader("bare")(lambda name: ExternalEncoder(Framing(8000, 80, 80), width=3))
    with pytest.raises(UserError, match="`identity` property"):
        mert_plugin.load("bare:x")


def test_a_wrong_frame_rate_is_reported(mine):
    encoder = mert_plugin.load("mine:a")
    encoder.framing = Framing(24_000, 480, 480)
    with pytest.raises(UserError, match=r"mine:a should give 2 layers of shape \[1, 50, 4\], but gave \[\[1, 25, 4\]"):
        encoder(noise(24_000))


def test_far_too_many_frames_are_reported_too(mine):
    encoder = mert_plugin.load("mine:a")
    encoder.framing = Framing(24_000, 1920, 1920)
    with pytest.raises(UserError, match=r"should give 2 layers of shape \[1, 12, 4\]"):
        encoder(noise(24_000))
