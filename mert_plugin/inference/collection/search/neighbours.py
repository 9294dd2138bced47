"""Find the tracks of a collection that are nearest to audio files."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mert_plugin.audio.decode import Damage, DecodeError, blocks_of
from mert_plugin.errors import UserError
from mert_plugin.inference.collection.search.index import Index
from mert_plugin.inference.collection.search.presence import Presence
from mert_plugin.inference.embedding_folder import audio_digest
from mert_plugin.runtime.parallel import batches

if TYPE_CHECKING:
    from mert_plugin.inference.embed import Embedder

logger = logging.getLogger(__name__)

_QUERIES_AT_ONCE = 32
_TRACKS_SAMPLED = 256  # to learn whether the music is on this machine at all


class Neighbour(NamedTuple):
    path: str
    score: float


def _vector(index: Index, query: Path, embedder: Callable[[], "Embedder"]) -> np.ndarray:
    if (row := index.row_of(audio_digest(query))) is not None:
        return np.asarray(index.vectors[row])
    try:
        vector = (own := embedder()).array(blocks_of(query, own.model.sample_rate, damage := Damage()))[0]
    except DecodeError as error:
        raise UserError(f"{query} is {error}. Give an audio file as the query.") from None
    if str(damage):
        logger.warning("warning: %s is %s.", query, damage)
    return np.asarray(vector)


def _ranked(index: Index, scores: np.ndarray, query: Path, presence: Presence) -> Iterator[Neighbour]:
    itself = os.path.realpath(query)
    for row in np.argsort(-scores, kind="stable"):
        track = index[row]
        if os.path.realpath(track.audio) != itself and presence(track):
            yield Neighbour(track.audio, round(float(scores[row]), 4))


def nearest(
    index: Index, queries: Sequence[Path], top: int, embedder: Callable[[], "Embedder"]
) -> list[list[Neighbour]]:
    """Return the `top` tracks for each query, best first, and without the query's own file.

    `embedder` is called only for a query whose bytes are not in the collection.
    """
    presence, found = Presence(index.folder, map(index.__getitem__, index.spread(_TRACKS_SAMPLED))), []
    for batch in batches(queries, _QUERIES_AT_ONCE):
        scores = index.similarities(np.stack([_vector(index, query, embedder) for query in batch]))
        for query, row in zip(batch, scores):
            found.append(list(itertools.islice(_ranked(index, row, query, presence), min(top, len(index)))))
    presence.warn()
    return found
