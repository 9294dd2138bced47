"""Music that the corpora of a mixture share.

No corpus's validation track is trained on through another corpus. A recording in several training sets counts once: it
stays in the smallest, so that a small corpus that was given a high weight keeps all its music.
"""

import itertools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.data.corpus.catalogue import Catalogue, open_catalogue, tracks_of
from mert_plugin.data.corpus.manifest import AnyManifest
from mert_plugin.data.corpus.splits import Corpus
from mert_plugin.data.corpus.versions import RECORD
from mert_plugin.data.packs.layout import PackedLayout
from mert_plugin.errors import UserError
from mert_plugin.storage.cache import cache_folder, node_cache_folder
from mert_plugin.storage.digests import digest
from mert_plugin.storage.locks import locked
from mert_plugin.storage.text import read_json
from mert_plugin.storage.writes import write_json

logger = logging.getLogger(__name__)

_VERSION = 2  # of the rule, and of the cached answers
_SEARCHED_AT_ONCE = 10_000  # recordings, whose fingerprints are in memory together


class Overlap:
    """Every rank gets the same answer. One of them works it out, and later starts reuse it."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora, self._key = corpora, digest(_VERSION, [_state(corpus) for corpus in corpora])
        found = _cached(self._key, self._compare)
        self._left_out = [{*each["validation"], *each["copies"]} for each in found]
        for corpus, each in zip(corpora, found):
            if each["validation"] or each["copies"]:
                logger.info(
                    "%s: left out of training are %d tracks that another corpus validates on, and %d that another "
                    "corpus trains on.",
                    *(corpus.layout.data, len(each["validation"]), len(each["copies"])),
                )

    def rows_left_out(self, position: int, manifest: AnyManifest) -> np.ndarray:
        """The rows of a training manifest of the corpus at `position` that must not be trained on."""
        keys = self._left_out[position]

        def find() -> list[tuple[int, int]]:
            return [(rows.start, rows.stop) for key, rows in tracks_of(manifest) if key in keys]

        spans = _cached(digest(self._key, position, str(manifest.path), manifest.content()), find) if keys else []
        return np.fromiter(itertools.chain.from_iterable(itertools.starmap(range, spans)), np.int64)

    def _compare(self) -> list[dict[str, list[str]]]:
        logger.info("Looking for music that the corpora share; later starts reuse the result.")
        count, sizes = len(self._corpora), [_training_samples(corpus) for corpus in self._corpora]
        validation: list[set[str]] = [set() for _ in range(count)]
        copies: list[set[str]] = [set() for _ in range(count)]
        with ExitStack() as stack:
            catalogues = [stack.enter_context(open_catalogue(corpus)) for corpus in self._corpora]
            for one, other in itertools.permutations(range(count), 2):
                validation[other] |= _trained_on(catalogues[one], "valid", catalogues[other])
                if (sizes[one], one) < (sizes[other], other):
                    copies[other] |= _trained_on(catalogues[one], "train", catalogues[other])
        return [{"validation": sorted(held), "copies": sorted(same - held)} for held, same in zip(validation, copies)]


def _trained_on(source: Catalogue, split: str, target: Catalogue) -> set[str]:
    """The training tracks of `target` that `split` of `source` has too. For validation, a shared excerpt is enough."""
    recordings, keys = source.recordings(split), set()
    while some := list(itertools.islice(recordings, _SEARCHED_AT_ONCE)):
        found = itertools.chain.from_iterable(target.find(some, source))
        keys |= {each.key for each in found if each.split == "train" and (each.is_copy or split == "valid")}
    return keys


def _training_samples(corpus: Corpus) -> int:
    if isinstance(corpus.layout, PackedLayout):
        return corpus.layout.generation.splits["train"].samples
    names = [name for name in corpus.layout.splits_found() if name.startswith("train")]
    return sum(int(corpus.manifest(name).samples.sum()) for name in (["train"] if "train" in names else names))


def _state(corpus: Corpus) -> object:
    """A value that changes when the corpus does."""
    if isinstance(layout := corpus.layout, PackedLayout):
        return layout.generation.id
    files = [layout.data / RECORD, *map(layout.manifest, layout.splits_found())]
    return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files if file.is_file()]


def _cache() -> Path:
    """In the user's cache, where a job that is queued again on other nodes finds it; or else on this node."""
    with suppress(OSError):
        (folder := cache_folder() / "overlaps").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return node_cache_folder()


def _cached(key: str, compute: Callable[[], Any]) -> Any:
    file = _cache() / f"{key}.json"
    with locked(file.with_suffix(".lock")):
        with suppress(UserError):
            return read_json(file)
        result = compute()
        with suppress(OSError):  # a full disk only costs the next start some time
            write_json(file, result)
        return result
