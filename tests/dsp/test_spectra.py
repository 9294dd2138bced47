import numpy as np
import pytest
import torch
from nnAudio.features import CQT

from mert_plugin.data.labels import perplexity
from mert_plugin.dsp.spectra import ConstantQ, LogMel
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.teachers.base import Setup, build_teacher
from tests.helpers import assert_close


def projector(*numbers):
    return build_teacher("rq", Setup(labels=tuple(f"rq_{number}" for number in numbers), codes=8192))


def music(clips, seconds):
    return torch.tensor(np.stack([synthesise(np.random.default_rng(seed), seconds) for seed in range(clips)]))


@pytest.mark.parametrize(("bins", "samples"), [(336, 48_000), (336, 9_001), (84, 319), (45, 24_000)])
def test_cqt_equals_nnaudio(bins, samples, device):
    noise = torch.randn(1, 48_000, generator=torch.Generator().manual_seed(0))
    oracle = CQT(24000, 320, 32.7, n_bins=bins, bins_per_octave=bins // 7, pad_mode="constant", verbose=False)
    waveforms = torch.cat([music(1, 2), noise])[:, :samples]
    for actual, expected in zip(ConstantQ(bins, 24000, 320).to(device)(waveforms.to(device)), oracle(waveforms).mT):
        assert_close(actual, expected, 2e-5)


def test_log_mel_equals_transformers():
    from transformers import audio_utils

    waveform = music(1, 1)
    filters = audio_utils.mel_filter_bank(1025, 120, 32.7, 12000, 24000, mel_scale="htk")
    window = audio_utils.window_function(2048, "hann")
    power = audio_utils.spectrogram(
        waveform[0].numpy(), window, 2048, 320, power=2, pad_mode="constant", mel_filters=filters
    )
    assert_close(LogMel(24000, 320)(waveform)[0], np.log(power.T + 1e-5), 1e-3)


def test_random_projection_labels_ignore_batch_mates_and_use_the_codebook_broadly():
    waveforms, labeller = music(8, 5), projector(0, 1)
    codes = labeller(waveforms)
    assert torch.equal(labeller(torch.stack([waveforms[3], 100 * waveforms[0]]))[:, 0], codes[:, 3])
    unstandardised = (labeller.log_mel(waveforms) @ labeller.projections[0] @ labeller.vectors[0].T).argmax(-1)
    assert perplexity(np.bincount(codes[0].flatten())) > 2 * perplexity(np.bincount(unstandardised.flatten()))
    noise = torch.randn(8, 120_000, generator=torch.Generator().manual_seed(0))
    assert len(labeller(noise)[0].unique()) > 2000  # 3,008 uniform draws would give about 2,500
    assert (codes[0] == codes[1]).float().mean() < 0.01
    assert torch.equal(projector(1)(waveforms)[0], codes[1])


def test_random_projections_never_change():
    """Checkpoints do not hold them. These are the first draws of NumPy's RandomState(0)."""
    projection = projector(0).projections[0]
    assert projection[0, :3].tolist() == pytest.approx([1.76405235, 0.40015721, 0.97873798])
