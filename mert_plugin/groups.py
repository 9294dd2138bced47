"""Things that belong together because they share something, directly or through others."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph


def joined(*keys: Sequence[Hashable]) -> np.ndarray:
    """A group's number for each item. Each of `keys` has one key for each item."""
    first: dict[tuple[int, Hashable], int] = {}
    pairs = [
        (item, first.setdefault((n, key), item)) for n, column in enumerate(keys) for item, key in enumerate(column)
    ]
    graph = coo_array(([True] * len(pairs), tuple(zip(*pairs))), shape=(len(keys[0]),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]
