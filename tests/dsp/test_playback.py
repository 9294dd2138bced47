"""The augmentations that imitate other copies of a song, and the resampler."""

import numpy as np
import pytest
import soxr
import torch

from mert_plugin.dsp.augmentation import at_level, draw_coding, draw_filters, filtered
from mert_plugin.dsp.spectra import Resampler
from mert_plugin.dsp.synthesis import synthesise
from tests.helpers import assert_close, tone


def decibels(audio):
    return 10 * audio.square().mean(dim=-1).log10()


@pytest.fixture(scope="module")
def music():
    return torch.from_numpy(synthesise(np.random.default_rng(0), 2))[None]


def test_a_flat_filter_returns_its_input(music, device):
    music = music[:, :30_001].to(device)
    assert_close(filtered(music, torch.ones(1, 512, device=device), torch.zeros(1, device=device)), music, 2e-3)


@pytest.mark.parametrize("bin_", [8, 100, 400])
def test_a_tone_gets_the_gain_that_was_drawn_for_its_frequency(bin_):
    gains = torch.from_numpy(draw_filters(np.random.default_rng(1), 6, 24000, 12, 0))
    tones = torch.from_numpy(tone(1, frequency_hz=bin_ * 24000 / 1024)).expand(6, -1)
    assert (decibels(filtered(tones, gains)) - decibels(tones)).tolist() == pytest.approx(
        (20 * gains[:, bin_].log10()).tolist(), abs=0.2
    )


def test_the_drawn_share_of_clips_is_low_passed_and_the_bass_stays():
    gains = draw_filters(np.random.default_rng(0), 2000, 24000, 0, 0.3)
    assert np.mean(gains[:, -1] < 0.9) == pytest.approx(0.3, abs=0.04)
    assert gains[:, :40].min() > 0.99  # up to 940 Hz


def test_coding_noise_follows_the_signals_level(music):
    both, steps = (
        torch.cat([music, music / 100]),
        torch.from_numpy(draw_coding(np.random.default_rng(0), 1, 1)).expand(2),
    )
    loud, quiet = (decibels(both) - decibels(filtered(both, torch.ones(2, 512), steps) - both)).tolist()
    assert 8 < loud < 32
    assert quiet == pytest.approx(loud, abs=0.1)


def test_silence_stays_silent():
    silence = torch.zeros(1, 4000)
    assert not filtered(at_level(silence, -20), torch.ones(1, 512), torch.ones(1)).any()


def test_the_level_of_a_padded_clip_is_that_of_its_own_samples(music):
    padded = torch.cat([music / 50, torch.zeros(1, 9000)], dim=1)
    scaled = at_level(padded, -20, torch.tensor([music.shape[1]]))
    assert decibels(scaled[:, : music.shape[1]]).item() == pytest.approx(-20, abs=1e-3)


@pytest.mark.parametrize("rate_hz", [16_000, 22_050, 24_000, 44_100, 48_000])
def test_the_resampler_agrees_with_soxr(rate_hz, device):
    audio = tone(1, frequency_hz=440) + tone(1, frequency_hz=6000)
    ours = Resampler(24000, rate_hz).to(device)(torch.from_numpy(audio)[None].to(device))[0]
    assert_close(ours[500:-500], soxr.resample(audio, 24000, rate_hz)[500:-500], 2e-3)


def test_the_resampler_removes_what_the_lower_rate_cannot_hold():
    assert Resampler(24000, 16000)(torch.from_numpy(tone(1, frequency_hz=9000))[None])[0, 500:-500].abs().max() < 1e-3
