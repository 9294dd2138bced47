"""Bringing the tracks that were found into the catalog: which are new, moved or changed, and which are copies.

Tracks are matched first by their digests, and then by their sound. Only those whose files have changed are touched.
"""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.files import digest
from mert_plugin.core.parallel import batches, in_threads
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.tracks import (
    ARCHIVE,
    DUPLICATE,
    FORMER,
    IN_CORPUS,
    MISSING,
    PRESENT,
    REPLACED,
    SUITE,
    UNUSABLE,
    IdSet,
    Track,
)
from mert_plugin.dsp.decoding import rated
from mert_plugin.dsp.fingerprints import MOST_UNHELD_SECONDS, MOST_UNHELD_SHARE, Fingerprint, Match, fingerprint_of
from mert_plugin.prepare.storage import Storage
from mert_plugin.prepare.summary import Changes

_BATCH_TRACKS = 2000  # searched for in one pass over the index
_LOSSLESS_SUFFIXES = (".wav", ".wave", ".w64", ".flac", ".aif", ".aiff", ".alac", ".ape", ".wv", ".tta")

Matches = Sequence[tuple[Track, Match]]


def take_found(catalog: Catalog, storage: Storage, unseen: IdSet, changes: Changes, prune: bool) -> IdSet:
    """Moves `catalog.found` into the catalog, and returns the ids of the tracks whose samples are new to the corpus.

    `unseen` has the tracks whose source file is not as it was. One that is not found again stays in the corpus, unless
    new music has taken its name or `prune` is set.
    """
    for track in catalog.among(unseen, DUPLICATE, UNUSABLE, ARCHIVE):
        catalog.delete(track)
    for track in catalog.tracks(DUPLICATE):
        if _original(catalog, track, unseen) is None:  # it may have to stand in for its original
            catalog.found.add(track)
            catalog.delete(track)

    added = IdSet()
    for track in catalog.found.those_in_use_first():  # of files with the same samples, the one in use stays in use
        if new := _take(catalog, track, unseen, changes):
            added.add(new.id)
    for track in catalog.among(added):
        occupant = next((other for other in catalog.named(track.source, PRESENT) if other.id in unseen), None)
        (changes.changed if occupant else changes.added).add(track.source)
        if occupant:
            _retire(catalog, occupant)

    for track in catalog.among(unseen):
        if any(other.content for other in catalog.with_file_digest(track.file, UNUSABLE)):
            _retire(catalog, track)  # it is still there, but too short for the new cutting
            continue
        (changes.pruned if prune else changes.missing).add(track.source)
        if not prune and (segments := storage.existing(track.segments)):
            catalog.update(track, state=MISSING, segments=segments)
        else:
            _retire(catalog, track)
    for track in catalog.tracks(REPLACED):
        others = () if prune else catalog.with_content(track.content, *IN_CORPUS)
        if prune or any(other.segments[0][0] == track.segments[0][0] for other in others):
            catalog.update(track, state=FORMER, segments=[])
    return added


def _original(catalog: Catalog, track: Track, unseen: IdSet) -> Track | None:
    """The track with the same samples that is known to be in the source."""
    return next((other for other in catalog.with_content(track.content, PRESENT) if other.id not in unseen), None)


def _take(catalog: Catalog, track: Track, unseen: IdSet, changes: Changes) -> Track | None:
    """Inserts a track that was found. Returns it if it takes the place of no unseen track."""
    track = replace(track, split="", omitted="", reason="", copy_of="")
    if not track.segments:
        catalog.insert(track)
        return None
    if original := _original(catalog, track, unseen):
        catalog.insert(replace(track, state=DUPLICATE, segments=original.segments, codec=original.codec))
        return None
    known = catalog.with_digests_of(track, *IN_CORPUS, REPLACED, FORMER)
    known.sort(key=lambda each: (each.content != track.content, not each.split, each.source))
    track = replace(track, state=PRESENT, split=next((each.split for each in known if each.split), ""))
    if (match := next((each for each in known if each.id in unseen), None)) is None:
        return catalog.insert(track)
    catalog.insert(replace(track, omitted=match.omitted, reason=match.reason, copy_of=match.copy_of))
    if match.source != track.source:
        changes.moved.add(f"{match.source} -> {track.source}")
    elif match.state == MISSING:
        changes.back.add(track.source)
    elif match.segments != track.segments:
        changes.changed.add(track.source)
    if (match.source, match.digests, match.segments) == (track.source, track.digests, track.segments):
        catalog.delete(match)
    else:
        _retire(catalog, match)
    return None


def _retire(catalog: Catalog, track: Track) -> None:
    """The new row has the highest id, so it is the latest word on its name."""
    catalog.delete(track)
    for earlier in catalog.named(track.source, FORMER):
        if (earlier.content, earlier.file) == (track.content, track.file):
            catalog.delete(earlier)
    catalog.insert(replace(track, state=REPLACED, omitted="", reason="", copy_of=""))


def add_fingerprints(catalog: Catalog, storage: Storage, threads: int) -> IdSet:
    """Gives every track of the corpus a fingerprint, and returns the ids of those whose fingerprint is new."""

    def look_up(track: Track) -> tuple[Track, Track | None, bytes]:
        if same := catalog.with_fingerprint(track.content):
            return track, same, b""
        stored = catalog.found.fingerprint(track)
        return track, None, stored or fingerprint_of(storage.samples(track), SAMPLE_RATE_HZ).to_bytes()

    new = IdSet()
    for track, same, stored in in_threads(look_up, catalog.without_fingerprint(), threads):
        if same:
            catalog.update(track, fingerprint=same.fingerprint)
            continue
        keys = Fingerprint.from_bytes(stored).keys() if stored else []
        catalog.update(track, fingerprint=catalog.fingerprints.add(track.content, stored, keys) if keys else "")
        new.add(track.id)
    catalog.fingerprints.flush()
    return new


def exclude(catalog: Catalog, clips: Iterable[tuple[str, Fingerprint, str]]) -> None:
    """Leaves out the tracks that share audio with a suite's clips, each of which has a name and a file's digest.

    The catalog keeps the clips' fingerprints, so music that is added later is kept out too.
    """
    for batch in batches(clips, _BATCH_TRACKS):
        prints, names = [], []
        for name, fingerprint, file in batch:
            content = digest(file, stored := fingerprint.to_bytes())
            if not catalog.with_content(content):
                pointer = catalog.fingerprints.add(content, stored, fingerprint.keys()) if fingerprint else ""
                catalog.insert(
                    Track(name, [], content=content, file=file, unit=content, fingerprint=pointer, state=SUITE)
                )
                prints.append(fingerprint)
                names.append(name)
        for name, matches in zip(names, catalog.matches(prints)):
            for track, _ in matches:
                _exclude(catalog, track.content, name)
    catalog.fingerprints.flush()
    for clip in catalog.suite_clips_among_the_music():
        for track in catalog.with_file_digest(clip.file):
            _exclude(catalog, track.content, clip.source)


def _exclude(catalog: Catalog, content: str, clip: str) -> None:
    for track in catalog.with_content(content, *IN_CORPUS):
        if track.omitted != "excluded":
            catalog.update(track, omitted="excluded", copy_of="", reason=f"excluded: it has the audio of {clip}")


def find_copies(catalog: Catalog, added: IdSet, fingerprinted: IdSet, prune: bool, rechecks: bool) -> np.ndarray:
    """Leaves new copies out, and returns the pairs of tracks that must share a split, as [pairs, 3].

    A pair has the id of a track that enters the manifests, that of another, and whether the first holds all of it.
    Two copies that were both in the manifests before they had fingerprints stay there until `prune`, because runs on
    that corpus must be able to continue. `rechecks` compares all known copies again.
    """
    finder = _CopyFinder(catalog, IdSet(itertools.chain(added, fingerprinted)), IdSet(added))
    copies = catalog.copies() if rechecks else catalog.copies_without_original()
    finder.check(itertools.chain(catalog.omitted_as("conflict"), copies))
    finder.check(catalog.copies_without_original())  # their original has just given way to a better copy
    for track in catalog.copies_in_manifests() if prune else ():
        catalog.update(track, omitted="copy")
    return np.array(finder.related, np.int64).reshape(-1, 3)


def related_in_validation(catalog: Catalog) -> list[tuple[int, int]]:
    """The ids of each pair of validation tracks that share material."""
    valid = [track for track in catalog.in_split("valid") if track.fingerprint]
    pairs = ((track, other) for track, matches in zip(valid, _matches(catalog, valid)) for other, _ in matches)
    return [(track.id, other.id) for track, other in pairs if other.is_in_manifests and other.split == "valid"]


def _matches(catalog: Catalog, tracks: Sequence[Track]) -> list[list[tuple[Track, Match]]]:
    prints = [catalog.fingerprints.load(str(track.fingerprint)) for track in tracks]
    return catalog.matches(prints, [track.content for track in tracks])


class _CopyFinder:
    """`unchecked` tracks have not been compared with the others yet. `entering` ones were not in the manifests."""

    def __init__(self, catalog: Catalog, unchecked: IdSet, entering: IdSet) -> None:
        self._catalog, self._unchecked, self._entering = catalog, unchecked, entering
        self.related = array("q")

    def check(self, reopened: Iterable[Track]) -> None:
        """Settles the unchecked tracks, and the `reopened` ones anew."""
        catalog = self._catalog
        for track in (track for track in reopened if track.omitted != "excluded"):
            self._unchecked.add(track.id)
            if track.omitted:
                self._entering.add(track.id)
            catalog.update(track, omitted="", reason="", copy_of="")
        # Of copies that are equally good, the first counts.
        order = catalog.in_order_of_precedence(self._unchecked, last=self._entering)
        self._unchecked = IdSet(order)
        for batch in batches(map(catalog.__getitem__, order), _BATCH_TRACKS):
            for track, matches in zip(batch, _matches(catalog, batch)):
                self._unchecked.remove(track.id)
                # The earlier tracks of this batch have been settled since the search.
                self._settle(track, [(catalog[other.id], match) for other, match in matches])

    def _settle(self, track: Track, matches: Matches) -> None:
        """A track is left out only if the corpus has nearly all of its sound."""
        for other, match in matches:
            if other.state == SUITE or (other.omitted == "excluded" and match.is_copy):
                _exclude(self._catalog, track.content, other.source)
                return
        earlier = [(other, match) for other, match in matches if other.id not in self._unchecked]
        counted = [(other, match) for other, match in earlier if other.is_in_manifests and not other.copy_of]
        is_entering, splits = track.id in self._entering, {other.split for other, _ in counted}

        def gives_way(other: Track, match: Match) -> bool:
            is_better = is_entering and match.second_is_copy and _quality(track) > _quality(other)
            return match.first_is_copy and not is_better

        def leave_out(copy: Track, original: Track) -> None:
            omitted = "copy" if is_entering else ""
            self._catalog.update(copy, omitted=omitted, copy_of=original.content, reason=f"a copy of {original.source}")

        if original := next((other for other, match in counted if gives_way(other, match)), None):
            leave_out(track, original)
        elif is_entering and splits >= {"train", "valid"} and _is_mix(track, counted):
            reason = "its sound, name or group ties it to tracks in both splits, which hold all of its music"
            self._catalog.update(track, omitted="conflict", reason=reason)
        else:
            for copy in (other for other, match in counted if match.second_is_copy):
                leave_out(copy, track)
        for other, match in earlier if is_entering else ():
            if other.split or (other.state in IN_CORPUS and other.omitted in ("", "copy")):
                self.related.extend((track.id, other.id, int(match.holds_second)))


def _quality(track: Track) -> list[int]:
    """Before format 4 the catalog has only the file's name and size to go by."""
    size = track.stamp[0] if track.stamp and track.source == track.unit else 0
    is_lossless = track.source.lower().endswith(_LOSSLESS_SUFFIXES)
    return track.quality or rated(SAMPLE_RATE_HZ, is_lossless, 8 * size / track.seconds)


def _is_mix(track: Track, matches: Matches) -> bool:
    """Whether nearly all of `track` consists of other tracks."""
    held, reached = 0.0, 0.0
    for start, seconds in sorted((max(0, m.offset_seconds), m.seconds) for _, m in matches if m.holds_second):
        held, reached = held + max(0, start + seconds - max(start, reached)), max(reached, start + seconds)
    return track.seconds - held <= min(MOST_UNHELD_SHARE * track.seconds, MOST_UNHELD_SECONDS)
