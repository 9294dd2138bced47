"""How similar two tracks are: the cosine of one layer's means over time, after whitening on the collection.

`python -m benchmarks.similarity` compares this with other layers and other scalings.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_RIDGE = 0.3  # added to each variance, of which the mean is 1, so that whitening does not amplify mere noise
_LEAST_SPREAD = 1e-3  # of the vectors' size; a smaller spread is rounding error
_MOST_FITTED = 100_000
_BLOCK_ROWS = 4096


def default_layer(depth: int) -> int:
    """Return the layer one sixth of the way up. That is layer 0 only where the next one is already the last."""
    return max(1, round(depth / 6)) if depth > 1 else 0


def blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
    return (vectors[start : start + _BLOCK_ROWS] for start in range(0, len(vectors), _BLOCK_ROWS))


class Whitening(NamedTuple):
    centre: np.ndarray  # [width]
    matrix: np.ndarray  # [width, width]

    @classmethod
    def fit(cls, vectors: np.ndarray) -> "Whitening":
        """Fit to [tracks, width]. The fewer the tracks, the less this does beyond centring and scaling each feature.

        Fully whitened, fewer tracks than features would all be equally far apart, copies included.
        """
        sample = vectors[:: -(-len(vectors) // _MOST_FITTED)]
        count, width = sample.shape
        centre = sample.sum(axis=0, dtype=np.float64) / (count + 1)  # with the origin, so that one track is not zero
        covariance = np.zeros((width, width))
        for block in blocks(sample):
            centred = block - centre
            covariance += centred.T @ centred / count
        floor = _LEAST_SPREAD**2 * np.mean(centre**2 + covariance.diagonal()) + 1e-30
        scales = (covariance.diagonal() + floor) ** -0.5
        variances, axes = np.linalg.eigh(covariance * scales * scales[:, None])
        matrix = scales[:, None] * axes / np.sqrt(variances.clip(0) + _RIDGE + width / count)
        return cls(centre.astype(np.float32), matrix.astype(np.float32))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray((vectors - self.centre) @ self.matrix)

    def lengths(self, vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([np.linalg.norm(self(block), axis=1) for block in blocks(vectors)]).clip(1e-20)

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """Return whitened vectors of length 1, whose dot products are the similarities."""
        return np.asarray(self(vectors) / self.lengths(vectors)[:, None])
