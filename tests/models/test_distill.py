"""A teacher's frames at the student's rate."""

import numpy as np
import pytest
import torch

from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.models.heads.distill import FeatureTeacher, at_frames
from tests.helpers import ROOT

STUDENT = Framing(24000, 960, 1025, 1025)  # 25 frames a second, the first at time 0


@pytest.mark.parametrize("hop_samples", [160, 320, 640, 1600], ids=lambda hop: f"{16000 // hop}Hz")
def test_each_frame_gets_the_features_of_its_own_time(hop_samples):
    teacher = Framing(16000, hop_samples, 400)
    seconds = (200 + hop_samples * torch.arange(teacher.frames(48000))) / 16000
    aligned = at_frames(seconds[None, :, None], torch.tensor([len(seconds)]), teacher, STUDENT, 74)[0, :, 0]
    assert aligned[2:-2].tolist() == pytest.approx((torch.arange(74) / 25)[2:-2].tolist(), abs=1e-3)


def test_a_faster_teacher_is_averaged_and_not_sampled():
    alternating = (-1.0) ** torch.arange(300)[None, :, None]
    assert at_frames(alternating, torch.tensor([300]), Framing(16000, 160, 400), STUDENT, 70)[0, 2:].abs().max() < 0.05


def test_frames_past_a_clips_end_do_not_reach_its_targets():
    features = torch.cat([torch.ones(1, 50, 1), torch.full((1, 100, 1), 9.0)], dim=1)
    assert at_frames(
        features, torch.tensor([50]), Framing(16000, 320, 400), STUDENT, 74
    ).flatten().tolist() == pytest.approx([1] * 74)


def test_targets_have_zero_mean_and_unit_variance_on_the_clips_that_the_teacher_was_fitted_to():
    teacher = FeatureTeacher(str(ROOT / "tests/format_1/fast_export"), None, STUDENT)
    clips = torch.from_numpy(synthesise(np.random.default_rng(0), 8)[:192_000]).view(4, -1)
    teacher.fit_to(lambda: (4, iter(clips)))
    targets = teacher(clips, None, STUDENT.frames(48_000), torch.float32).flatten(0, 1)
    assert targets.mean(dim=0).abs().max() < 1e-3
    assert targets.std(dim=0).tolist() == pytest.approx([1] * 16, abs=0.01)
