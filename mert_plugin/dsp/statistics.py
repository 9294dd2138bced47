"""Statistics of distributions."""

import numpy as np


def perplexity(weights: np.ndarray) -> float:
    """Return exp(entropy) of the normalised weights: the effective number of categories."""
    shares = weights[weights > 0] / weights.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def centred_cosines(queries: np.ndarray, searched: np.ndarray) -> np.ndarray:
    """Compare vectors [count, width], less the mean of those that are searched. The result is [queries, searched]."""
    centre = searched.mean(axis=0, dtype=np.float64)
    queries, searched = (
        centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-30)
        for centred in (queries - centre, searched - centre)
    )
    return np.asarray(queries @ searched.T)


def mean_average_precision(vectors: np.ndarray, groups: np.ndarray) -> float:
    """How well each of `vectors` [count, width] ranks the others of its group first. One with no other is left out."""
    cosines = centred_cosines(vectors, vectors)
    np.fill_diagonal(cosines, -np.inf)
    hits = groups[np.argsort(-cosines, axis=1, kind="stable")[:, :-1]] == groups[:, None]
    hits = hits[hits.any(axis=1)]
    return float(np.mean((hits * hits.cumsum(axis=1) / np.arange(1, len(groups))).sum(axis=1) / hits.sum(axis=1)))
