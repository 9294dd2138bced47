"""The changes that `mert evaluate --robustness` applies do what their names say."""

import numpy as np
import pytest
import soxr
from scipy import signal

from mert_plugin.dsp.degradations import CHANGES
from mert_plugin.dsp.synthesis import synthesise

MUSIC = synthesise(np.random.default_rng(0), 1)


def gain_db(name, frequency_hz):
    tone = np.sin(2 * np.pi * frequency_hz * np.arange(24000) / 24000).astype(np.float32) / 4
    return 20 * np.log10(CHANGES[name](tone, 24000)[6000:18000].std() / tone.std())


@pytest.mark.parametrize(
    ("name", "frequency_hz", "expected_db"),
    [
        *(("-6dB", 440, -6), ("-12dB", 440, -12)),
        *(("lowpass", 1000, 0), ("lowpass", 4000, -3), ("lowpass", 8000, -48.2)),
        *(("eq", 60, 4), ("eq", 1000, -2), ("eq", 8000, 3)),
    ],
)
def test_a_tone_gets_the_documented_gain(name, frequency_hz, expected_db):
    assert gain_db(name, frequency_hz) == pytest.approx(expected_db, abs=0.1)


@pytest.mark.parametrize("rate_hz", [8000, 16000, 24000, 96000])
@pytest.mark.parametrize("name", CHANGES)
def test_the_result_is_aligned_with_the_input(name, rate_hz):
    audio = soxr.resample(MUSIC, 24000, rate_hz)
    assert signal.correlate(CHANGES[name](audio, rate_hz), audio).argmax() == len(audio) - 1


@pytest.mark.parametrize("samples", [1, 577, 24000])
@pytest.mark.parametrize("name", CHANGES)
def test_the_length_and_the_type_are_kept(name, samples):
    changed = CHANGES[name](MUSIC[:samples], 24000)
    assert (changed.shape, changed.dtype) == ((samples,), np.float32)


def test_mp3_adds_the_noise_of_a_lossy_codec():
    assert 10 < 20 * np.log10(MUSIC.std() / (CHANGES["mp3"](MUSIC, 24000) - MUSIC).std()) < 45
