import numpy as np
import pytest
import soxr
import torch

from mert_plugin.dsp.augmentation import BLOCK, MARGIN, step_for, transposed


def played(clips, steps, samples, device="cpu"):
    margin = np.zeros(MARGIN)
    flat = np.concatenate([*(part for clip in clips for part in (margin, clip)), np.zeros(max(steps) + 2 * MARGIN)])
    starts = np.cumsum([MARGIN, *(len(clip) + MARGIN for clip in clips[:-1])])
    audio, starts, each = (torch.tensor(values, device=device) for values in (flat, starts, steps))
    return transposed(audio, starts, each, samples, max(steps)).cpu().numpy()


def decibels(error, signal):
    return 10 * np.log10(np.mean(error**2) / np.mean(signal**2))


def test_each_clip_of_a_batch_is_what_soxr_gives(device):
    rng, steps = np.random.default_rng(0), [step_for(semitones) for semitones in (-12, -6, -0.1, 0, 0.1, 3, 6, 12)]
    clips = [soxr.resample(rng.normal(size=7000), 1, 3, "VHQ") for _ in steps]  # up to 4 kHz, so none is cut off
    for clip, step, ours in zip(clips, steps, played(clips, steps, 10_000, device)):
        expected = soxr.resample(clip, step, BLOCK, "VHQ")[200:10_000]
        assert decibels(ours[200:] - expected, expected) < -75, step


@pytest.mark.parametrize(("semitones", "frequency_hz"), [(6, 8700), (6, 11000), (12, 6200), (1, 11500)])
def test_what_would_land_above_the_nyquist_frequency_is_removed(semitones, frequency_hz):
    tone = np.sin(2 * np.pi * frequency_hz / 24000 * np.arange(24000))
    assert decibels(played([tone], [step_for(semitones)], 10_000)[0, 100:], tone) < -60


def test_a_clip_hears_nothing_of_its_neighbours():
    quiet = played([np.ones(3000), np.zeros(3000), np.ones(3000)], [300, 300, 300], 3000 * BLOCK // 300)[1]
    assert not quiet.any()
