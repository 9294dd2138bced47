"""Which tracks are for validation. A track never moves once it has a split."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from mert_plugin.config.options import SAMPLE_RATE_HZ
from mert_plugin.prepare.tracks import Cutting, Track

VALID_SHARE = 0.05
MOST_VALID_TRACKS = 200


def _groups(tracks: Sequence[Track]) -> list[list[Track]]:
    """Tracks that are the same music: the same name but for the suffix, or the same samples."""
    parents = list(range(len(tracks)))

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    first_with: dict[tuple[str, str], int] = {}
    for index, track in enumerate(tracks):
        for key in (("name", str(PurePosixPath(track.source).with_suffix("")).casefold()), ("content", track.content)):
            parents[root(index)] = root(first_with.setdefault(key, index))
    groups: dict[int, list[Track]] = {}
    for index, track in enumerate(tracks):
        groups.setdefault(root(index), []).append(track)
    return list(groups.values()) if len(groups) > 1 else [[track] for track in tracks]


def _preference(group: list[Track]) -> tuple[bool, bytes]:
    """As good as random, but a track too short for the presets comes last."""
    longest = max(samples for track in group for _, samples in track.segments)
    return longest < Cutting.min_seconds * SAMPLE_RATE_HZ, hashlib.sha256(os.fsencode(group[0].source)).digest()


def assign_splits(tracks: Sequence[Track], stored: Mapping[str, str]) -> dict[str, str]:
    """`train` or `valid` for each source. Only to keep a split from being empty does a stored track move."""
    groups, splits = sorted(_groups(tracks), key=_preference), dict(stored)
    wanted = min(MOST_VALID_TRACKS, max(1, round(VALID_SHARE * len(groups)))) if len(groups) > 1 else 0
    known = [next((stored[track.source] for track in group if track.source in stored), None) for group in groups]
    wanted -= known.count("valid")
    for group, split in zip(groups, known):
        if split is None:
            split, wanted = "valid" if wanted > 0 else "train", wanted - 1
        for track in group:
            splits.setdefault(track.source, split)
    for split, group in (("valid", groups[0]), ("train", groups[-1])):
        if all(splits[track.source] != split for track in tracks) and (split == "train" or len(groups) > 1):
            splits.update((track.source, split) for track in group)
    return splits
