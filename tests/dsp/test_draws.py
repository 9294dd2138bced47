import numpy as np
import pytest
import torch
from fairseq.data.data_utils import compute_mask_indices

from mert_plugin.dsp.augmentation import add_excerpts, draw_excerpts, span_mask


@pytest.mark.parametrize(
    ("clips", "frames", "prob", "length"), [(1, 374, 0.8, 5), (15, 374, 0.8, 5), (4, 40, 0.65, 10)]
)
def test_masks_have_fairseqs_statistics(clips, frames, prob, length):
    np.random.seed(0)
    rng, padding, draws = np.random.default_rng(0), torch.zeros(clips, frames, dtype=torch.bool), range(3000 // clips)
    ours = np.stack([span_mask(rng, clips, frames, prob, length) for _ in draws])
    theirs = np.stack([compute_mask_indices((clips, frames), padding, prob, length, min_masks=2) for _ in draws])
    assert ours.mean() == pytest.approx(theirs.mean(), abs=0.006)
    assert np.diff(ours).mean() == pytest.approx(np.diff(theirs).mean(), rel=0.03)  # how often a span begins or ends
    np.testing.assert_allclose(ours.mean(axis=(0, 1)), theirs.mean(axis=(0, 1)), atol=0.06)
    assert (ours.sum(axis=2) == ours.sum(axis=2)[:, :1]).all()


def test_mixup_adds_excerpts_of_other_clips():
    rng, counts = np.random.default_rng(0), []
    waveform = rng.normal(size=(6, 100))
    for _ in range(150):
        excerpts = draw_excerpts(rng, 6, 100, prob=0.25, counts=(1, 3), lengths=(20, 130))
        expected = waveform.copy()
        for clip in range(6):
            for source, place, length in excerpts[:, :, clip]:
                other, start = divmod(source, 100)
                assert other != clip and (length == 0 or 20 <= length <= 100)
                expected[clip, place : place + length] += 0.5 * waveform[other, start : start + length]
        np.testing.assert_allclose(add_excerpts(torch.tensor(waveform), torch.tensor(excerpts), 0.5), expected)
        counts += (excerpts[:, 2] > 0).sum(axis=0).tolist()
    assert set(counts) == {0, 1, 2, 3} and np.mean(np.array(counts) > 0) == pytest.approx(0.25, abs=0.04)


def test_a_batch_of_one_clip_is_left_alone():
    assert len(draw_excerpts(np.random.default_rng(0), 1, 100, 1.0, (1, 3), (20, 30))) == 0
