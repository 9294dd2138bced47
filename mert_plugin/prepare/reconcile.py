"""Updating the record with what was found in the source. Only the tracks whose files have changed are touched."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from mert_plugin.data.catalog import (
    DUPLICATE,
    FORMER,
    IN_CORPUS,
    MISSING,
    PRESENT,
    REPLACED,
    SUITE,
    UNUSABLE,
    Track,
    TrackTable,
    to_blob,
)

MOST_SHOWN = 10


@dataclass
class Names:
    """A count of things, and the first few of them."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        self.first += [name] * (len(self.first) < MOST_SHOWN)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        collected = cls()
        for name in names:
            collected.add(name)
        return collected

    def __str__(self) -> str:
        return ", ".join(self.first[:3]) + (f" and {self.count - 3} more" if self.count > 3 else "")


@dataclass
class Changes:
    added: Names = field(default_factory=Names)
    moved: Names = field(default_factory=Names)
    changed: Names = field(default_factory=Names)
    back: Names = field(default_factory=Names)
    missing: Names = field(default_factory=Names)
    pruned: Names = field(default_factory=Names)
    withdrawn: Names = field(default_factory=Names)  # from validation


# The table `unsettled` has the id of each recorded track that has not been seen again as it was.
_UNSETTLED = "id IN (SELECT id FROM unsettled)"
_IS_UNSETTLED = "EXISTS (SELECT 1 FROM unsettled WHERE unsettled.id = tracks.id)"
_SAME_MUSIC = "(content = ? OR file = ?)"


def _digests(track: Track) -> tuple[str | None, str | None]:
    return track.content or None, track.file or None


def reconcile(tracks: TrackTable, found: TrackTable, kept: Callable[[Track], list[Any]], prune: bool) -> Changes:
    """Moves the tracks of `found` into `tracks`. `kept` gives those segments of a track that still exist.

    A track that is not found stays in the corpus, unless new music has taken its name or `prune` is set.
    """
    changes = Changes()
    for track in tracks.each(f"{_UNSETTLED} AND NOT {IN_CORPUS}"):
        tracks.delete(track)
    original = f"SELECT 1 FROM tracks WHERE content = copy.content AND state = '{PRESENT}' AND NOT {_IS_UNSETTLED}"
    orphans = f"SELECT id FROM tracks AS copy WHERE state = '{DUPLICATE}' AND NOT EXISTS ({original})"
    for track in tracks.each(f"id IN ({orphans})"):  # one of these may have to stand in for its original
        found.insert(track)
        tracks.delete(track)

    # Of several files with the same samples, the one that was in use stays in use.
    same = "source = found.source AND (content = found.content OR file = found.file)"
    order = f"NOT EXISTS (SELECT 1 FROM tracks WHERE {same} AND {IN_CORPUS}), source"
    for track in found.each("1", order=order):
        _take(tracks, track, changes)
    for track in tracks.each("id IN (SELECT id FROM unmatched)"):
        occupant = tracks.first(f"source = ? AND state = '{PRESENT}' AND {_IS_UNSETTLED}", to_blob(track.source))
        (changes.changed if occupant else changes.added).add(track.source)
        if occupant:
            _retire(tracks, occupant)

    for track in tracks.each(_UNSETTLED):
        if track.file and tracks.first(f"file = ? AND state = '{UNUSABLE}' AND content != ''", track.file):
            _retire(tracks, track)  # it is still there, but too short for the new cutting
            continue
        (changes.pruned if prune else changes.missing).add(track.source)
        if not prune and (segments := kept(track)):
            tracks.update(track, state=MISSING, segments=segments)
        else:
            _retire(tracks, track)
    for track in tracks.each(f"state = '{REPLACED}'"):
        if prune or _is_in_use(tracks, track):
            tracks.update(track, state=FORMER, segments=[])
    return changes


def _take(tracks: TrackTable, track: Track, changes: Changes) -> None:
    track = replace(track, split="", omitted="", reason="", copy_of="")
    if not track.segments:
        tracks.insert(track)
        return
    if original := tracks.first(f"content = ? AND state = '{PRESENT}' AND NOT {_IS_UNSETTLED}", track.content):
        tracks.insert(replace(track, state=DUPLICATE, segments=original.segments, codec=original.codec))
        return
    known = tracks.all(f"{_SAME_MUSIC} AND state NOT IN ('{DUPLICATE}', '{UNUSABLE}', '{SUITE}')", *_digests(track))
    known.sort(key=lambda each: (each.content != track.content, not each.split, each.source))
    split = next((each.split for each in known if each.split), "")
    track = replace(track, state=PRESENT, split=split)
    unsettled = {each.id for each in tracks.all(f"{_SAME_MUSIC} AND {_IS_UNSETTLED}", *_digests(track))}
    if (match := next((each for each in known if each.id in unsettled), None)) is None:
        tracks.database.run("INSERT INTO unmatched VALUES (?)", tracks.insert(track).id)
        return
    tracks.insert(replace(track, omitted=match.omitted, reason=match.reason, copy_of=match.copy_of))
    if match.source != track.source:
        changes.moved.add(f"{match.source} -> {track.source}")
    elif match.state == MISSING:
        changes.back.add(track.source)
    elif match.segments != track.segments:
        changes.changed.add(track.source)
    if (match.source, match.digests, match.segments) == (track.source, track.digests, track.segments):
        tracks.delete(match)
    else:
        _retire(tracks, match)


def _is_in_use(tracks: TrackTable, track: Track) -> bool:
    others = tracks.all(f"content = ? AND {IN_CORPUS} AND id != ?", track.content, track.id)
    return any(other.segments[0][0] == track.segments[0][0] for other in others)


def _retire(tracks: TrackTable, track: Track) -> None:
    """The new row has the highest id, so it is the latest word on its name."""
    tracks.delete(track)
    for earlier in tracks.all(f"source = ? AND state = '{FORMER}'", to_blob(track.source)):
        if (earlier.content, earlier.file) == (track.content, track.file):
            tracks.delete(earlier)
    tracks.insert(replace(track, state=REPLACED, omitted="", reason="", copy_of=""))
