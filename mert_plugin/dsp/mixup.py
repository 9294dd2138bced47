"""In-batch mixup: excerpts of other clips, added at random places. Drawn on the host, applied on the device."""

import numpy as np
import torch
from torch import Tensor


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


def add_excerpts(waveform: Tensor, excerpts: Tensor, longest: int, volume: float) -> Tensor:
    """A mixed copy of `waveform` [batch, samples]. No excerpt is longer than `longest`."""
    samples = waveform.shape[1]
    offsets = torch.arange(min(longest, samples), device=waveform.device)
    mixed, flat = waveform.clone(), waveform.flatten()
    for source, place, length in excerpts[..., None]:
        excerpt = flat[(source + offsets).clamp(max=len(flat) - 1)]
        # Past its length an excerpt adds zeros; they wrap round, so that no place is written twice.
        mixed.scatter_add_(1, (place + offsets) % samples, torch.where(offsets < length, volume * excerpt, 0))
    return mixed
