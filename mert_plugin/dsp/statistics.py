"""How evenly something is spread."""

import numpy as np


def perplexity(weights: np.ndarray) -> float:
    """exp(entropy): the number of equal weights that would be spread as evenly."""
    shares = weights[weights > 0] / weights.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))
