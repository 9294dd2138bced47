"""Group the copies of each recording by their acoustic fingerprints.

Embeddings cannot do this: a trimmed copy can be farther from its original than another piece of the same album is.
"""

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mert_plugin.core.errors import listed
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.processes import usable_cores
from mert_plugin.dsp.decoding import DecodeError, quality_of
from mert_plugin.dsp.fingerprints import ANCHOR, Fingerprint, FingerprintCache, RecordingIndex, compare
from mert_plugin.inference.folder import JournalEntry, read_fingerprint
from mert_plugin.inference.search import Index, StalenessCheck

logger = logging.getLogger(__name__)

_UNKNOWN = Fingerprint(0, np.zeros(0, ANCHOR))


class _Fingerprints(Sequence[Fingerprint]):
    """Reads a fingerprint when it is asked for, because a million of them take 15 GB."""

    def __init__(self, folder: Path, tracks: Sequence[JournalEntry]) -> None:
        self._folder, self._tracks = folder, tracks
        missing = [number for number, track in enumerate(tracks) if self._stored(track) is None]
        made = in_threads(self._from_audio, (tracks[number] for number in missing), usable_cores())
        self._made = dict(zip(missing, tqdm(made, "Fingerprinting", len(missing), unit="track", delay=3)))
        if unknown := [tracks[number].audio for number, each in self._made.items() if each is _UNKNOWN]:
            logger.warning("Cannot read %s, so only exact copies of that audio are found.", listed(unknown, 3))

    def _stored(self, track: JournalEntry) -> Fingerprint | None:
        """Earlier releases stored none."""
        with suppress(ValueError):
            return Fingerprint.from_bytes(read_fingerprint(self._folder, track))
        return None

    @staticmethod
    def _from_audio(track: JournalEntry) -> Fingerprint:
        with suppress(DecodeError, OSError):
            return FingerprintCache().of_file(Path(track.audio))[0]
        return _UNKNOWN

    def __len__(self) -> int:
        return len(self._tracks)

    def __getitem__(self, number: Any) -> Any:
        return self._made[number] if number in self._made else self._stored(self._tracks[number])


def _groups_of_copies(
    prints: Sequence[Fingerprint], counts: Callable[[int], bool], quality: Callable[[int], Any]
) -> list[list[int]]:
    """Return groups of positions in `prints`. Those that `counts` rejects are left out.

    The first of a group holds nearly all the sound of the others, and has the best `quality` of those that do. A
    recording joins a group only if it also matches the shortest one there. So two pieces are not joined through a
    medley that holds both; each forms a group with the medley.
    """
    index, groups = RecordingIndex.in_memory(prints), []
    groups_of: dict[int, list[list[int]]] = {}  # for each recording so far
    compared = functools.lru_cache(maxsize=1024)(lambda one, other: compare(prints[one], prints[other]))

    def is_copy(number: int, of: int) -> bool:
        match = compared(of, number)
        return match is not None and match.second_is_copy

    longest_first = np.argsort([-each.seconds for each in prints], kind="stable").tolist()
    for number in tqdm(longest_first, "Comparing", unit="track", delay=3, mininterval=1):
        others = [other for other in index.candidates([prints[number]])[0] if other in groups_of]
        original = next((other for other in others if is_copy(number, other) and counts(other)), None)
        groups_of[number] = []
        if original is None or not counts(number):
            continue
        fitting = (each for each in groups_of[original] if is_copy(number, each[0]))
        if (group := next((each for each in fitting if compared(each[-1], number)), None)) is None:
            groups.append(group := [original])
            groups_of[original].append(group)
        group.append(number)
        groups_of[number].append(group)
    for group in groups:
        ranked = sorted(group, key=quality, reverse=True)
        best = next(one for one in ranked if one == group[0] or all(is_copy(o, one) for o in group if o != one))
        group.insert(0, group.pop(group.index(best)))
    return groups


def duplicates(index: Index) -> list[list[str]]:
    """Return the paths in each group of copies, the one to keep first."""
    by_bytes = defaultdict(list)
    for track in index:
        by_bytes[track.audio_digest or track.audio].append(track)
    recordings, is_current = list(by_bytes.values()), StalenessCheck(index.folder, index)

    @functools.cache
    def paths(number: int) -> list[str]:
        """A symbolic link is not a copy: whoever deleted its target as a duplicate would lose the track."""
        present = sorted((track.audio for track in recordings[number] if is_current(track)), key=os.path.islink)
        real: dict[str, str] = {}
        for path in present:
            real.setdefault(os.path.realpath(path), path)
        return list(real.values())

    prints = _Fingerprints(index.folder, [tracks[0] for tracks in recordings])
    groups = _groups_of_copies(prints, lambda number: bool(paths(number)), lambda n: quality_of(Path(paths(n)[0])))
    grouped = {number for group in groups for number in group}
    groups += [[number] for number, tracks in enumerate(recordings) if len(tracks) > 1 and number not in grouped]
    named = [[path for number in group for path in paths(number)] for group in groups]
    is_current.warn()
    return sorted(group for group in named if len(group) > 1)
