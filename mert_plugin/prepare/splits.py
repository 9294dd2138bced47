"""Choosing the validation tracks.

A training track never goes to validation. A validation track leaves it only when new music is tied to it that cannot
join it there.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import Cutting
from mert_plugin.data.tracks import IN_CORPUS, Track
from mert_plugin.prepare.reconcile import related_in_validation
from mert_plugin.prepare.summary import Names

_VALID_SHARE = 0.05
_MOST_VALID_TRACKS = 200
_TRAIN, _VALID = 1, 2  # bits, so that a group can have both
_BITS = {"": 0, "train": _TRAIN, "valid": _VALID}
# The names of a song's stems in MUSDB and MedleyDB.
_STEM_NAME = re.compile(r"((?i:mix|mixture|vocals|drums|bass|accompaniment)|.*_MIX)(\.\w+)+")
_STEM_ENDING = re.compile(r"(?<=[^/])[._ -]+(mix|mixture|vocals|drums|bass|other|accompaniment|instrumental)$")
_STEM_FOLDERS = re.compile(r"(?i)(^|/)(mixtures|sources)/")  # DSD100 has a folder for each song under both
_MOST_STEMS = 64
_SPARE_TRACKS = 3  # that new music may always add to validation


@dataclass(frozen=True)
class Grouping:
    """The value of --group-by. It is empty by default."""

    text: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"|none|artist|folder:[1-9][0-9]{0,2}", self.text):
            raise UserError(f"--group-by takes artist, or folder:DEPTH as in folder:1, or none. Got {self.text!r}.")

    @property
    def is_given(self) -> bool:
        return self.text not in ("", "none")

    def group(self, source: str, artist: str | None) -> str:
        """Empty for a track that belongs to no group that the user has asked for."""
        if self.text.startswith("folder:"):
            return "/".join(source.split("/")[:-1][: int(self.text.partition(":")[2])])
        return " ".join((artist or "").casefold().split()) if self.is_given else ""


def assign_splits(catalog: Catalog, grouping: Grouping, related: np.ndarray) -> Names:
    """Gives a split to each track that has none, and returns those that had to leave validation.

    Tracks share a split if they have one stem or group, or are `related`, which is what `find_copies` returns.
    """
    _keep_groups_whole(catalog, grouping)
    withdrawn = _assign(catalog, grouping, related) if len(related) or catalog.has_any_in_manifests("") else Names()
    for copy in (copy for copy in catalog.omitted_as("copy") if copy.split != "train"):
        if split := next((each.split for each in catalog.with_content(copy.copy_of, *IN_CORPUS) if each.split), None):
            catalog.update(copy, split=split)
    return withdrawn


def _folders(source: str) -> Iterator[str]:
    """The folders around a track, from the outermost in. An archive counts as one."""
    return (source[: slash.start()] for slash in re.finditer("/", source))


def _default_groups(catalog: Catalog) -> Callable[[str], str]:
    """A track's group is the largest folder around it that fits into validation, or that holds the stems of a song."""
    sizes, songs, total = Counter[str](), set(), 0
    for source in catalog.sources_in_manifests():
        sizes.update(_folders(source))
        folder, _, base = source.rpartition("/")
        songs |= {folder} if _STEM_NAME.fullmatch(base) else set()
        total += 1
    most = min(_MOST_VALID_TRACKS, _VALID_SHARE * total)
    groups = {folder for folder, size in sizes.items() if size <= most or (folder in songs and size <= _MOST_STEMS)}

    def group(source: str) -> str:
        if (own := source.rpartition("/")[0]) in songs and own in groups and _STEM_FOLDERS.search(own):
            return _STEM_FOLDERS.sub("/", own)
        return next((folder for folder in _folders(source) if folder in groups), "")

    return group


def _keys(catalog: Catalog, grouping: Grouping) -> np.ndarray:
    """[tracks in the manifests, 4]: the id, the split, and numbers that stand for the stem and the group."""
    by_default = (lambda source: "") if grouping.text else _default_groups(catalog)

    def row(number: int, split: str, source: str, artist: str | None) -> tuple[int, int, int, int]:
        stem = hash(_STEM_ENDING.sub("", os.path.splitext(source)[0].casefold()))
        group = grouping.group(source, artist) or by_default(source)
        return number, _BITS[split], stem, hash((group,)) if group else stem

    return np.fromiter((row(*each) for each in catalog.splits_in_manifests()), np.dtype((np.int64, 4)))


def _keep_groups_whole(catalog: Catalog, grouping: Grouping) -> None:
    """A track that is moved or retagged into a group of the other split is left out while it stays there."""
    for track in catalog.omitted_as("group"):
        catalog.update(track, omitted="", reason="")
    if not grouping.is_given or not catalog.has_any_in_manifests():
        return
    is_new_grouping = grouping.text != catalog.header.group_by
    ids, splits, stems, groups = _keys(catalog, grouping).T
    if is_new_grouping and (groups == stems).all():
        what = "has an artist tag" if grouping.text == "artist" else "lies in a subfolder"
        raise UserError(f"--group-by {grouping.text} has nothing to go by: no track {what}. Group in another way.")
    is_grouped, groups = groups != stems, np.unique(groups, return_inverse=True)[1]
    train, valid = (np.bincount(groups, is_grouped & (splits == bit))[groups] for bit in (_TRAIN, _VALID))
    outnumbered = np.where(splits == _VALID, train > valid, (splits == _TRAIN) & is_grouped & (valid >= train))
    misplaced = (catalog[number] for number in ids[outnumbered & is_grouped].tolist())
    if is_new_grouping and (names := Names.of(track.source for track in misplaced)).count:
        raise UserError(
            f"--group-by {grouping.text} does not fit this corpus: some groups already have tracks in both splits "
            f"({names}), and a training track never moves to validation. Prepare into a new DATA."
        )
    for track in misplaced:
        group = grouping.group(track.source, track.artist)
        catalog.update(track, omitted="group", reason=f"its group, {group}, is in the other split")


def _assign(catalog: Catalog, grouping: Grouping, related: np.ndarray) -> Names:
    """Join the new and the validation tracks into components, each of which gets one split."""
    ids, splits, stems, groups = _keys(catalog, grouping).T
    stems, groups = (np.unique(keys, return_inverse=True)[1] for keys in (stems, groups))
    total, is_open = int(stems.max(initial=0)) + 1, splits != _TRAIN
    open_ids, is_valid, count = ids[is_open], splits[is_open] == _VALID, int(is_open.sum())
    if not count:
        return Names()

    # The splits that each of them is tied to through other tracks, and the pairs of them that are tied to each other.
    tied, pairs = np.zeros(count, np.int64), []
    for keys in (stems, groups):
        in_training = np.isin(keys[is_open], keys[~is_open])  # with validation tracks too, only in an older corpus
        tied |= _TRAIN * (in_training & ~is_valid)
        _, first, same = np.unique(keys[is_open], return_index=True, return_inverse=True)
        pairs.append(np.column_stack([np.arange(count), first[same]])[~in_training])
    ties = np.concatenate([related[:, [0, 1]], related[:, [1, 0]]])
    ties = ties[np.isin(ties[:, 0], open_ids)]
    other_splits = np.fromiter((_BITS[catalog[int(other)].split] for other in ties[:, 1]), np.int64)
    np.bitwise_or.at(tied, np.searchsorted(open_ids, ties[:, 0]), other_splits)
    pairs.append(np.searchsorted(open_ids, ties[np.isin(ties[:, 1], open_ids)]))
    tied |= _VALID * is_valid

    def track_at(position: int) -> Track:
        return catalog[int(open_ids[position])]

    def joined() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The component of each track; and the splits that each component is tied to, and its size."""
        component = _components(np.concatenate(pairs), count)
        np.bitwise_or.at(chosen := np.zeros(component.max() + 1, np.int64), component, tied)
        sizes = np.bincount(component[np.unique(stems[is_open], return_index=True)[1]], minlength=len(chosen))
        return component, chosen, sizes

    share = min(_MOST_VALID_TRACKS, max(1, round(_VALID_SHARE * total)))
    component, chosen, sizes = joined()
    is_drawn = ~is_valid & np.isin(open_ids, ties[:, 0])
    if (is_crowded := _crowded(component, chosen, sizes, is_drawn, share)).any() or (chosen == _TRAIN | _VALID).any():
        pairs.append(np.searchsorted(open_ids, np.array(related_in_validation(catalog), np.int64).reshape(-1, 2)))
        tied |= _TRAIN * is_crowded[component]
        component, chosen, sizes = joined()
    leaving = [track_at(position) for position in np.flatnonzero(is_valid & (chosen[component] != _VALID)).tolist()]
    withdrawn = Names.of(track.source for track in leaving)
    if left_out := [track.id for track in leaving if _withdraw(catalog, track, related)]:
        _assign(catalog, grouping, related[~np.isin(related[:, 1], left_out)])  # those tie nothing any more
        return withdrawn

    preference = _preferences(catalog, track_at, component, chosen)
    has_training = not is_open.all() or bool((chosen & _TRAIN).any())
    _fill_validation(chosen, sizes, preference, share, has_training)
    for position in np.flatnonzero(~is_valid).tolist():
        catalog.update(track_at(position), split="valid" if chosen[component[position]] == _VALID else "train")
    return withdrawn


def _crowded(
    component: np.ndarray, chosen: np.ndarray, sizes: np.ndarray, is_drawn: np.ndarray, share: int
) -> np.ndarray:
    """Which components would put validation far above its share. `is_drawn` marks the new tracks that share sound."""
    growth = np.bincount(component[is_drawn], minlength=len(chosen)) * (chosen == _VALID)
    is_crowded, taken = np.zeros(len(chosen), bool), sizes[chosen == _VALID].sum()
    for number in np.argsort(-growth, kind="stable")[: np.count_nonzero(growth > _SPARE_TRACKS)]:
        if taken > max(2 * share, share + _SPARE_TRACKS):
            is_crowded[number], taken = True, taken - sizes[number]
    return is_crowded


def _withdraw(catalog: Catalog, track: Track, related: np.ndarray) -> bool:
    """Move a validation track to training. Return True if it is left out instead, since a new track holds all of it."""
    holders = sorted(related[(related[:, 1] == track.id) & (related[:, 2] == 1), 0].tolist())
    if (holder := next((catalog[number] for number in holders if catalog[number].is_in_manifests), None)) is None:
        catalog.update(track, split="train")
        return False
    for each in [track, *catalog.copies_of(track)]:
        catalog.update(each, split="train", omitted="copy", copy_of=holder.content, reason=f"part of {holder.source}")
    return True


def _fill_validation(
    chosen: np.ndarray, sizes: np.ndarray, preference: np.ndarray, share: int, has_training: bool
) -> None:
    """Choose components that are tied to no split, until validation has its share."""
    taken, free = sizes[chosen == _VALID].sum(), np.flatnonzero(chosen == 0)
    free = free[np.argsort(preference[free], kind="stable")]
    if not has_training and len(free):
        free = np.delete(free, len(free) - 1 - np.argmax(sizes[free][::-1]))  # the largest group is for training
    for number in free.tolist():
        if taken >= share:
            break
        if sizes[number] <= share - taken:
            chosen[number], taken = _VALID, taken + sizes[number]
    if not taken and len(free):  # every group is larger than the share
        chosen[free[np.argmin(sizes[free])]] = _VALID


def _components(pairs: np.ndarray, count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # scipy takes long to import

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _preferences(
    catalog: Catalog, track_at: Callable[[int], Track], component: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    """The order in which components go to validation: as good as random, but very short tracks come last.

    New music under an old name may be a new rip of the same piece, so this also puts that name's split into `chosen`.
    """
    preference = np.full(len(chosen), np.iinfo(np.int64).max)
    for position, number in enumerate(component):
        if chosen[number]:
            continue
        track = track_at(position)
        chosen[number] = _BITS[catalog.last_split_of(track.source)]
        is_short = max(samples for _, samples in track.segments) < Cutting.min_seconds * SAMPLE_RATE_HZ
        drawn = int.from_bytes(hashlib.sha256(os.fsencode(track.source)).digest()[:7], "big")
        preference[number] = min(preference[number], is_short << 56 | drawn)
    return preference
