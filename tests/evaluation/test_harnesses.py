"""`scripts/check_harnesses` runs HEAR's and X-ARES's own checks."""

import soxr
import torch

import mert_plugin
from mert_plugin import hear
from mert_plugin.harnesses import MarbleEncoder, XaresEncoder
from tests.helpers import assert_close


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
    assert torch.equal(layers, torch.stack(mert_plugin.load(finished_run.folder)(audio).hidden_states))
    assert not layers.requires_grad and MarbleEncoder(frozen=False)(audio)[-1].requires_grad
    assert_close(XaresEncoder()(audio), torch.nn.functional.layer_norm(layers, (16,)).mean(dim=0))
