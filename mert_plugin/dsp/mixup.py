"""In-batch mixup: excerpts of other clips, added at random places."""

import numpy as np


def draw_excerpts(
    rng: np.random.Generator, clips: int, samples: int, prob: float, counts: tuple[int, int], lengths: tuple[int, int]
) -> np.ndarray:
    """[most excerpts, 3, clips]: the start in the flattened batch, the start in the clip, and the length (0: none)."""
    shape = (counts[1] if clips > 1 and prob > 0 else 0, clips)
    count = rng.integers(*counts, clips, endpoint=True) * (rng.random(clips) < prob)
    length = np.minimum(rng.integers(*lengths, shape, endpoint=True), samples)
    other = (np.arange(clips) + rng.integers(1, max(clips, 2), shape)) % clips
    source, place = rng.integers(0, samples - length, (2, *shape), endpoint=True)
    return np.stack([other * samples + source, place, length * (np.arange(shape[0])[:, None] < count)], axis=1)


def add_excerpts(waveform: np.ndarray, excerpts: np.ndarray, volume: float) -> np.ndarray:
    """A mixed copy of `waveform` [batch, samples]."""
    mixed, flat = waveform.copy(), waveform.reshape(-1)
    for one_for_each_clip in excerpts:
        for clip, (source, place, length) in zip(mixed, one_for_each_clip.T.tolist()):
            if length:
                clip[place : place + length] += volume * flat[source : source + length]
    return mixed
