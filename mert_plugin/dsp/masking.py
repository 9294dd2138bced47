"""HuBERT's span masks, and MuQ's block masks."""

import numpy as np


def span_mask(rng: np.random.Generator, clips: int, frames: int, prob: float, length: int) -> np.ndarray:
    """Draw a mask [clips, frames], true where masked, distributed as fairseq's `compute_mask_indices`.

    Spans may overlap. Frames are then unmasked at random until every clip has the same number of masked frames.
    """
    mask = np.zeros((clips, frames + length), bool)
    for row in mask:
        spans = min(frames, max(2, int(prob * frames / length + rng.random())))
        starts = rng.choice(min(frames, max(frames - length, spans + 1)), spans, replace=False)
        row[(starts[:, None] + np.arange(length)).ravel()] = True
    mask = np.ascontiguousarray(mask[:, :frames])
    fewest = mask.sum(axis=1).min()
    for row in mask:
        masked = np.flatnonzero(row)
        row[rng.choice(masked, len(masked) - fewest, replace=False)] = False
    return mask


def block_mask(rng: np.random.Generator, clips: int, frames: int, prob: float, length: int) -> np.ndarray:
    """Draw a mask [clips, frames] of whole, aligned blocks. Each clip has at least one, so that it has a loss."""
    draws = rng.random((clips, frames // length))
    blocks = (draws < prob) | (draws == draws.min(axis=1, keepdims=True, initial=1))
    return np.pad(blocks.repeat(length, axis=1), ((0, 0), (0, frames % length)))


def most_masked(frames: int, prob: float, length: int) -> int:
    """Return an upper bound on the masked frames in one clip of `span_mask`."""
    return min(frames, length * max(2, int(prob * frames / length) + 1))
