"""The target of the onset head."""

import pytest
import torch

from mert_plugin.config.task import TaskOptions
from mert_plugin.encoders import family_of
from mert_plugin.models.heads import HeadSetup
from mert_plugin.models.heads.songs import OnsetHead
from tests.helpers import assert_close, micro_options, tone

BANDS = 4


def head_and_framing(family):
    options = micro_options(audio_extract_type=family)
    built = family_of(options, 24000)
    return OnsetHead(HeadSetup(options, TaskOptions(), built)), built.framing


@pytest.mark.parametrize("family", ["conformer", "w2v_conv", "melspec"])
@pytest.mark.parametrize(("frequency_hz", "band"), [(100, 0), (500, 1), (2000, 2), (8000, 3)])
def test_the_target_peaks_in_a_notes_band_as_it_begins(family, frequency_hz, band):
    head, framing = head_and_framing(family)
    audio = torch.cat([torch.zeros(12000), 0.1 * torch.from_numpy(tone(0.5, frequency_hz=frequency_hz)).float()])
    frames = framing.frames(len(audio))
    steps = head.target(audio[None], frames).reshape(-1, BANDS)[:, band]
    seconds = (framing.first_middle + int(steps.argmax()) * framing.hop_samples * frames / len(steps)) / 24000
    assert seconds == pytest.approx(0.5, abs=0.021)
    assert steps.max() > 2


def test_padding_changes_no_target():
    head, framing = head_and_framing("conformer")
    audio = 0.1 * torch.randn(1, 24000, generator=torch.Generator().manual_seed(0))
    frames, padded = framing.frames(24000), torch.nn.functional.pad(audio, (0, 9600))
    targets = head.target(padded, framing.frames(33600), torch.tensor([frames]))
    assert_close(targets[:, :frames], head.target(audio, frames))


@pytest.mark.parametrize("frames", [1, 20])
def test_silence_has_a_target_of_zero(frames):
    head, _ = head_and_framing("conformer")
    assert head.target(torch.zeros(2, 1025 + 960 * (frames - 1)), frames).abs().max() == 0
