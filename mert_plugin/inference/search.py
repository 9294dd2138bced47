"""`mert similar`: search a folder of embeddings. It imports torch only for a query from outside the collection.

Two tracks' similarity is the cosine of one layer's means over time, after whitening on the collection.
`python -m benchmarks.similarity` compares this with other layers and other scalings.
"""

import itertools
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import cache_folder, digest, whole_file
from mert_plugin.core.outputs import Output, Provenance, claimed
from mert_plugin.core.parallel import batches
from mert_plugin.dsp.decoding import Damage, DecodeError, blocks_of
from mert_plugin.inference import migration
from mert_plugin.inference.folder import (
    HIDDEN_FOLDER,
    LAYERS,
    MODEL,
    Journal,
    JournalEntry,
    entry_line,
    is_intact,
    open_embedding,
    parse_entry,
    result_stamp,
)
from mert_plugin.inference.results import audio_digest, audio_stamp, has_content

if TYPE_CHECKING:
    from mert_plugin.inference.embed import Embedder

logger = logging.getLogger(__name__)

_RIDGE = 0.3  # added to each variance, of which the mean is 1, so that whitening does not amplify mere noise
_LEAST_SPREAD = 1e-3  # of the vectors' size; a smaller spread is rounding error
_MOST_FITTED = 100_000
_BLOCK_ROWS = 4096
_INDEX_VERSION = 1  # raise it when the index's arrays or the similarity change
_QUERIES_AT_ONCE = 32
_TRACKS_SAMPLED = 256  # to learn whether the music is on this machine at all
_GIVE_MODEL = "Give that model as --model."
_MOST_POINTS = 100_000  # the projector loads no more
_PROJECTOR_CONFIG = """embeddings {
  tensor_name: "tracks"
  tensor_path: "vectors.tsv"
  metadata_path: "tracks.tsv"
}
"""
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def default_layer(depth: int) -> int:
    """Return the layer one sixth of the way up. That is layer 0 only where the next one is already the last."""
    return max(1, round(depth / 6)) if depth > 1 else 0


def _blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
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
        for block in _blocks(sample):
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
        return np.concatenate([np.linalg.norm(self(block), axis=1) for block in _blocks(vectors)]).clip(1e-20)

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """Return whitened vectors of length 1, whose dot products are the similarities."""
        return np.asarray(self(vectors) / self.lengths(vectors)[:, None])


class NoEmbeddings(UserError):
    """The folder has nothing that can be searched."""


class _Arrays(NamedTuple):
    """The index file holds these in turn, each in the format of a .npy file. Rows are sorted by the audio's path."""

    vectors: np.ndarray  # [tracks, width], before whitening
    lengths: np.ndarray  # [tracks], after whitening
    centre: np.ndarray
    matrix: np.ndarray
    audio_digests: np.ndarray
    vector_keys: np.ndarray  # a row is carried over to the next index if its key is the same there
    offsets: np.ndarray  # [tracks + 1], into `lines`
    lines: np.ndarray  # the bytes of each track's journal line
    state: np.ndarray  # [1], the digest of what the index was built from


def _mapped(file: IO[bytes]) -> np.ndarray:
    """Map the next array of the file into memory."""
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.hasobject:
        raise ValueError("An index holds no Python objects.")
    start = file.tell()
    array = np.memmap(file, dtype, "r", start, shape)
    file.seek(start + array.nbytes)
    return np.asarray(array)


def _read(path: Path) -> _Arrays | None:
    with suppress(OSError, ValueError, EOFError), open(path, "rb") as file:
        return _Arrays(*(_mapped(file) for _ in _Arrays._fields))
    return None


def _position(record: Provenance, layer: int | None) -> int | None:
    """Return the position of the searched layer in each result, or None if the folder has no record of its layers."""
    if not (stored := record.settings.get(LAYERS)):
        if layer is not None:
            raise UserError("This folder does not record its layers. Leave out --layer, or run `mert embed` again.")
        return None
    depth = record.progress.get("depth", max(stored))
    if layer is None:
        return min(range(len(stored)), key=lambda at: (abs(stored[at] - default_layer(depth)), -stored[at]))
    if (counted := layer + depth + 1 if layer < 0 else layer) not in stored:
        raise UserError(f"These embeddings have only the layers {listed(stored, 50)}. Choose --layer among them.")
    return int(stored.index(counted))


def _tracks(journal: Journal, folder: Path) -> list[JournalEntry]:
    """Return one entry for each audio file, without those whose embeddings were deleted or edited."""
    newest = {}
    for entry in sorted(journal.entries.values(), key=lambda each: each.generation):
        if is_intact(entry, f"{folder}/{entry.name}"):
            for audio, stamp in entry.sources.items():
                newest[audio] = entry._replace(audio=audio, audio_stamp=stamp, twins=None) if entry.twins else entry
    return [newest[audio] for audio in sorted(newest)]


def _vectors(
    folder: Path, tracks: Sequence[JournalEntry], position: int | None, earlier: _Arrays | None
) -> Iterator[tuple[JournalEntry, str, np.ndarray]]:
    """Yield each usable track with its key and its vector, which is read from its .npy file only if it is new."""
    known = {key: row for row, key in enumerate(earlier.vector_keys.tolist())} if earlier else {}
    for entry in tqdm(tracks, "Indexing", unit="track", delay=3, mininterval=1):
        file = f"{folder}/{entry.name}"
        key = digest(position, entry.result_digest or (entry.name, result_stamp(file)))
        if earlier and (row := known.get(key.encode())) is not None:
            yield entry, key, earlier.vectors[row]
        elif (layers := open_embedding(file)) is not None and (position or 0) < len(layers):
            values = layers[default_layer(len(layers) - 1) if position is None else position]
            vector = np.asarray(values if values.ndim == 1 else values.mean(axis=0, dtype=np.float64), np.float32)
            if np.isfinite(vector).all():
                yield entry, key, vector


def _build(path: Path, rows: Iterator[tuple[JournalEntry, str, np.ndarray]], state: str) -> _Arrays | None:
    """Write the index and return it, or None if there are no rows."""
    lines, digests, keys, width = [], [], [], 0
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for entry, key, vector in rows:
            if len(vector) == (width := width or len(vector)):  # the second release let models share a folder
                spool.write(vector.tobytes())
                lines.append(entry_line(entry))
                digests.append(entry.audio_digest.encode())
                keys.append(key)
        if not lines:
            return None
        spool.flush()
        vectors = np.asarray(np.memmap(spool, np.float32, "r", shape=(len(lines), width)))
    whitening = Whitening.fit(vectors)
    arrays = _Arrays(
        vectors,
        whitening.lengths(vectors),
        *whitening,
        audio_digests=np.array(digests, "S32"),
        vector_keys=np.array(keys, "S"),
        offsets=np.cumsum([0, *map(len, lines)]),
        lines=np.frombuffer(b"".join(lines), np.uint8),
        state=np.array([state], "S"),
    )
    with whole_file(path) as file:
        for array in arrays:
            np.save(file, array)
    return arrays


class Index:
    """One file with a vector for each track, so that a search need not open every embedding.

    It is a cache. It names the state of the journal that it was built from, and is rebuilt as soon as that differs.
    """

    def __init__(self, folder: Path, layer: int | None = None) -> None:
        """Open the folder's index, after bringing it up to date. That of a read-only folder goes to the cache."""
        self.folder, self.record = folder, Output(folder, "embed").read_record() or Provenance()
        position, journal = _position(self.record, layer), Journal(folder)
        self.layer: int | None = None if position is None else self.record.settings[LAYERS][position]
        state = digest(_INDEX_VERSION, position, [(file.name, result_stamp(file)) for file in journal.files()])
        name = "index" if position is None else f"index.{position}"
        beside, cached = folder / HIDDEN_FOLDER / name, cache_folder() / "search" / f"{digest(str(folder))}.{name}"
        found = [arrays for arrays in map(_read, (beside, cached)) if arrays]
        arrays = next((each for each in found if each.state[0] == state.encode()), None)
        if arrays is None and journal.files():
            path = beside if os.access(beside.parent if beside.parent.exists() else folder, os.W_OK) else cached
            path.parent.mkdir(parents=True, exist_ok=True)
            arrays = _build(path, _vectors(folder, _tracks(journal, folder), position, next(iter(found), None)), state)
        if arrays is None:
            raise NoEmbeddings(
                f"{folder} has no embeddings whose audio is known. Give the --out folder of `mert embed`. If an "
                "earlier release wrote it, run that `mert embed` command again."
            )
        self._arrays, self.vectors, self.whitening = arrays, arrays.vectors, Whitening(arrays.centre, arrays.matrix)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, row: int) -> JournalEntry:
        start, end = self._arrays.offsets[row : row + 2]
        if (entry := parse_entry(self._arrays.lines[start:end].tobytes())) is None:
            raise UserError(f"The search index is damaged. Delete {self.folder / HIDDEN_FOLDER}/index*, and try again.")
        return entry

    def __iter__(self) -> Iterator[JournalEntry]:
        return map(self.__getitem__, range(len(self)))

    def spread(self, most: int) -> np.ndarray:
        """Return up to `most` rows, evenly spaced."""
        return np.linspace(0, len(self), min(most, len(self)), endpoint=False).astype(int)

    def row_of(self, audio_digest: str) -> int | None:
        rows = np.flatnonzero(self._arrays.audio_digests == audio_digest.encode())
        return int(rows[0]) if audio_digest and len(rows) else None

    def similarities(self, queries: np.ndarray) -> np.ndarray:
        """Compare vectors [queries, width] with every track, as [queries, tracks]."""
        weights = self.whitening.directions(queries) @ self.whitening.matrix.T
        products = weights @ self.vectors.T - (weights @ self.whitening.centre)[:, None]
        return np.asarray((products / self._arrays.lengths).clip(-1, 1))


class StalenessCheck:
    """Checks the tracks that a search is about to name against the files as they are now."""

    def __init__(self, folder: Path, tracks: Iterable[JournalEntry]) -> None:
        """If none of `tracks` has its audio, the embeddings were copied without the music, and missing audio counts."""
        self._folder = folder
        self._has_no_audio = not any(os.path.exists(track.audio) for track in tracks)
        self._outdated: dict[str, None] = {}

    def __call__(self, track: JournalEntry) -> bool:
        """Tell whether the track's embedding is still there, and is that of the audio at its path."""
        if not is_intact(track, f"{self._folder}/{track.name}"):
            return False
        if not (stamp := audio_stamp(track.audio)) and self._has_no_audio:
            return True
        if stamp and (stamp == track.audio_stamp or has_content(track.audio, track.audio_digest)):
            return True
        self._outdated[track.audio] = None
        return False

    def warn(self) -> None:
        if self._has_no_audio:
            logger.warning(
                "The audio is not where it was embedded, so these paths may be out of date. If it has moved, run "
                "`mert embed` on its new place."
            )
        if self._outdated:
            logger.warning(
                "Left out audio that was moved, changed or deleted after it was embedded: %s. Run `mert embed` again "
                "to find what was moved or changed.",
                listed(self._outdated, 3),
            )


def _recorded_places(index: Index) -> list[str]:
    """Return where the model was, and where it is if it has moved together with the folder."""
    notes = index.record.progress
    if not (source := notes.get("model")):
        raise UserError(f"{index.folder} does not record which model made it. {_GIVE_MODEL}")
    if not (relative := notes.get("model_from_here")):
        return [source]  # a hub name, or a name for a registered loader
    beside = os.path.normpath(os.path.join(os.path.realpath(index.folder), relative))
    if not (places := [place for place in dict.fromkeys([source, beside]) if os.path.exists(place)]):
        raise UserError(f"{index.folder} was made with {source}, which is no longer there. {_GIVE_MODEL}")
    return places


def query_embedder(index: Index, given: str | None) -> "Embedder":
    """Return an embedder that treats a query as the index's tracks were treated. `given` is the user's --model."""
    from mert_plugin.encoders.loading import load_encoder, placed
    from mert_plugin.inference.embed import Embedder, summed

    places, settings = [given] if given else _recorded_places(index), index.record.settings
    for place in places:
        model = placed(load_encoder(place), "fp32")
        if index.layer is None:
            return Embedder(model, [migration.searched_layer(index, model, place)], reduce=summed)
        if (embedder := Embedder(model, reduce=summed)).settings[MODEL] == settings[MODEL]:
            embedder.layers = [index.layer]
            embedder.windowing = replace(embedder.windowing, frames=settings["--window"], margin=settings["--overlap"])
            return embedder
    was = "" if given else ", although it was at that path; its run may have trained further"
    raise UserError(f"{places[0]} is not the model that made {index.folder}{was}. {_GIVE_MODEL}")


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


def _ranked(index: Index, scores: np.ndarray, query: Path, staleness: StalenessCheck) -> Iterator[Neighbour]:
    itself = os.path.realpath(query)
    for row in np.argsort(-scores, kind="stable"):
        track = index[row]
        if os.path.realpath(track.audio) != itself and staleness(track):
            yield Neighbour(track.audio, round(float(scores[row]), 4))


def nearest(
    index: Index, queries: Sequence[Path], top: int, embedder: Callable[[], "Embedder"]
) -> list[list[Neighbour]]:
    """Return the `top` tracks for each query, best first, and without the query's own file.

    `embedder` is called only for a query whose bytes are not in the collection.
    """
    staleness, found = StalenessCheck(index.folder, map(index.__getitem__, index.spread(_TRACKS_SAMPLED))), []
    for batch in batches(queries, _QUERIES_AT_ONCE):
        scores = index.similarities(np.stack([_vector(index, query, embedder) for query in batch]))
        for query, row in zip(batch, scores):
            found.append(list(itertools.islice(_ranked(index, row, query, staleness), min(top, len(index)))))
    staleness.warn()
    return found


def one_line(path: str) -> str:
    """Spell out the tabs, line breaks, control codes and undecodable bytes of a file name, as in `a\\tb.mp3`."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), path)


def _labels(path: str) -> str:
    """Return a row of tracks.tsv. A name that a spreadsheet would take for a formula gets `./` in front."""
    folder, name = os.path.split(one_line(path))
    return "\t".join([name if name[:1].isalnum() else f"./{name}", folder])


def write_projector(index: Index, out: Path) -> int:
    """Write whitened vectors for TensorBoard's projector, so that its cosine is a search's. Return their number."""
    staleness = StalenessCheck(index.folder, index)
    rows = [row for row in index.spread(_MOST_POINTS) if staleness(index[row])]
    staleness.warn()
    if not rows:
        raise UserError(f"None of the tracks in {index.folder} is up to date. Run `mert embed` again.")
    places = os.path.realpath(index.folder), os.path.relpath(os.path.realpath(index.folder), os.path.realpath(out))
    record = Provenance(subjects={index.folder.name: [digest(place) for place in places]})
    with claimed(out, "similar") as output:
        output.require_same(record)
        with open(output.staged / "vectors.tsv", "wb") as file:
            for batch in batches(rows, 4096):
                np.savetxt(file, index.whitening.directions(index.vectors[batch]), "%.4g", "\t")
        lines = ["track\tfolder", *(_labels(index[row].audio) for row in rows), ""]
        (output.staged / "tracks.tsv").write_text("\n".join(lines), encoding="utf-8")
        (output.staged / "projector_config.pbtxt").write_text(_PROJECTOR_CONFIG)
        output.publish(record)
    return len(rows)
