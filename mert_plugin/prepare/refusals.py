"""What `mert prepare` refuses, so that a slip in a path or an option loses nothing. Nothing here changes the corpus."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import file_digest
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.core.stores import store_at
from mert_plugin.core.urls import Location, location
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import Published
from mert_plugin.data.generations import LOCKS, PACKS
from mert_plugin.data.layout import Layout
from mert_plugin.data.tracks import IN_CORPUS, KNOWN, PRESENT, IdSet, Track
from mert_plugin.prepare.archives import ArchiveError
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination
from mert_plugin.prepare.library import AUDIO_FOLDER, SEGMENTS_OF_A_CORPUS, is_archive, is_audio, is_hidden
from mert_plugin.prepare.scan import TrackIdentifier
from mert_plugin.prepare.sources import Item, Listing, SourceReader, folder_of
from mert_plugin.prepare.summary import Names, others_in_archives

_BOTH = "for one corpus of both, keep each album, or a link to it, in a subfolder of one folder, and prepare that"


def refuse_unfit_corpus(destination: Destination, old: Published, has_source: bool, packs: bool) -> None:
    data, folder = destination.location, destination.folder
    if folder is None and old.stored is not None and old.generation is None:
        raise UserError(
            f"{data} is an unpacked corpus. Run `mert prepare DATA --pack` on a local copy, and upload that."
        )
    if has_source or old.stored is not None:
        return
    if folder is None or not Layout(folder, folder).splits_found():
        raise UserError(f"{data} has no train.tsv with clips, and no packs. Run `mert prepare SOURCE DATA` first.")
    if packs:
        raise UserError(
            f"{data} is another tool's corpus, and only one from `mert prepare` can be packed in place. Give the "
            "folder of its audio as SOURCE, and a new DATA."
        )


def refuse_overlap(source: Location, data: Location) -> None:
    if isinstance(source, Path) and not source.is_dir() and folder_of(source) == source:
        raise UserError(f"{source} is not a folder. Give the folder that holds the music, or one archive.")
    if _is_inside(data, source) or any(_is_inside(source, data.resolve() / name) for name in (AUDIO_FOLDER, PACKS)):
        raise UserError(f"{data} and {source} overlap, and the source is never changed. Put DATA elsewhere.")


def _is_inside(inner: Location, outer: Location) -> bool:
    return f"{inner.resolve()}/".startswith(f"{outer.resolve()}".rstrip("/") + "/")


def refuse_no_music(listing: Listing) -> None:
    if listing.files.count:
        return
    if any(reason == SEGMENTS_OF_A_CORPUS for _, reason in listing.files.skipped()):
        raise UserError(f"{listing.source} holds a corpus and no other music. Give the music first, then DATA.")
    raise UserError(
        f"{listing.source} holds no audio files (WAV, FLAC, MP3, Ogg, Opus, AIFF, M4A), and no tar, zip or Parquet "
        "files. Check the path."
    )


def refuse_other_folders(source: Location, destination: Destination) -> None:
    """A new corpus must not be mixed with other things."""
    data, store = destination.location, destination.store
    if isinstance(data, Path) and data.exists() and not data.is_dir():
        raise UserError(f"{data} is a file. Give a new folder as DATA.")
    is_begun = (destination.folder / LOCKS).is_dir() if destination.folder else any(store.list(CUTS_FOLDER))
    if isinstance(data, Path):  # a first `mert prepare` that was killed may have left links that lead nowhere
        names = (file.name for file in data.glob("*.tsv") if file.exists())
    else:
        names = (entry.name for entry in store.list())
    if any("/" not in name and name.endswith(".tsv") and not is_hidden(name) for name in names):
        raise UserError(
            f"{data} holds manifests that `mert prepare` did not write, and it will not overwrite them. "
            "Choose another folder; or, to label that corpus, leave out SOURCE."
        )
    for name in () if is_begun else (entry.name for entry in store.list()):
        is_ours = name.startswith(f"{PACKS}/") or any(map(is_hidden, name.split("/")))
        if (is_audio(name) or is_archive(name)) and not is_ours and not _is_inside(data / name, source):
            raise UserError(f"{data} holds audio ({name}) and is no corpus. Give the music first, then a new folder.")


def refuse_blind_pruning(catalog: Catalog, listing: Listing) -> None:
    for folder, reason in listing.files.skipped():
        if reason.startswith("unreadable") and catalog.has_tracks_under(folder):
            raise UserError(
                f"{listing.source / folder} is {reason}, so --prune would delete its tracks. Nothing was changed. "
                "Make it readable, or remove it."
            )


def refuse_too_little(catalog: Catalog, shards: int) -> None:
    if not (segments := catalog.count_segments("train")):
        reasons = Names.of(f"{t.source} ({why})" for t in catalog.left_out() if (why := t.left_out or t.reason))
        if not reasons.count and (others := others_in_archives(catalog)):
            reasons.add(f"the archives hold no audio, only files of these kinds: {', '.join(sorted(others)[:10])}")
        purpose = " for training" if catalog.has_any_in_manifests() else ""
        raise UserError(
            f"No track can be used{purpose}: {str(reasons) or 'none is left'}. Add music, or give other options. "
            "The corpus is as it was."
        )
    if shards > segments:
        raise UserError(f"--shards {shards} is more than the {segments} training segments. Give fewer.")


def refuse_other_music(
    destination: Destination, catalog: Catalog, listing: Listing, prune: bool, share: RankInfo
) -> None:
    """The source must be the one that the corpus was made from. Names and sizes prove nothing: albums share them."""
    source, data, earlier = listing.source, destination.location, catalog.header.music
    if not earlier:
        return
    if location(earlier).resolve() != source.resolve():
        if (names := _SourceComparison(destination, catalog, listing, share).lacking()).count:
            raise UserError(
                f"{data} was made from {earlier}, and {source} is other music: it lacks {names.count} of the tracks "
                f"({names}). Nothing was changed. Choose another DATA; or, {_BOTH}."
            )
    elif not prune and not _has_unchanged_file(catalog, listing, share):
        names = _SourceComparison(destination, catalog, listing, share).replaced()
        if names.count > 1:
            raise UserError(
                f"{data} was made from other music in {source}: none of it is left, and {names} would be replaced. "
                f"Nothing was changed. Choose another DATA; give --prune to drop the earlier music; or, {_BOTH}."
            )


def _has_unchanged_file(catalog: Catalog, listing: Listing, share: RankInfo) -> bool:
    """The usual case, which the first file of a rank's own share settles."""
    first, every = listing.share(share.rank, share.ranks).start, listing.share()
    positions = itertools.chain(range(first, every.stop), range(every.start, first))
    return any(catalog.has_tracks_of(*listing[position]) for position in positions)


class _SourceComparison:
    """Identifies the tracks of the source by their digests."""

    def __init__(self, destination: Destination, catalog: Catalog, listing: Listing, share: RankInfo) -> None:
        catalog.load_all()
        self._catalog, self._listing, self._threads = catalog, listing, share.threads
        self._reader = SourceReader(listing.store, scratch := destination.new_scratch())
        self._identifier = TrackIdentifier(catalog, catalog.header, self._reader, lambda track: True, scratch)
        clues = (clue for source, size in catalog.known_sources() for clue in (_stem(source), size))
        self._clues = np.unique(np.fromiter(map(hash, clues), np.int64))

    def _is_clue(self, stem_or_size: str | int) -> bool:
        """Whether a known track has this stem or size, which makes a file worth reading."""
        return hash(stem_or_size) in self._clues[self._clues.searchsorted(hash(stem_or_size)) :][:1]

    def _identified(self) -> Iterator[tuple[str, Track | None]]:
        """The name of each track in the source; with its digests if it was worth reading, and gives segments."""
        files = (self._listing[position] for position in self._listing.share())
        items = (item for file in files for item in self._reader.items(file) if not item.is_archive)
        with closing(in_threads(lambda item: (item.source, self._identify(item)), items, self._threads, 4)) as results:
            for source, track in results:
                yield source, track if track and track.segments else None

    def _identify(self, item: Item) -> Track | None:
        stamp, namesakes = item.file.stamp, self._catalog.named(item.source, *KNOWN)
        known = next((track for track in namesakes if stamp and track.stamp in (stamp, stamp[:2])), None)
        if known is None and self._is_clue(_stem(item.source)):  # a retagged file is known by its samples
            track, folder, _ = self._identifier.identify(item)
            if folder:
                shutil.rmtree(folder)
            return track
        if item.copy or (known is None and stamp and self._is_clue(stamp[0])):
            with suppress(ArchiveError, OSError), self._reader.opened(item) as path:
                if known is None and path.is_file():
                    return self._catalog.first_with_file_digest(file_digest(path))
        return known

    def replaced(self) -> Names:
        """The names that other music has taken. None, and no more reading, once one track is found."""
        catalog, taken = self._catalog, IdSet()
        for source, track in self._identified():
            if track and catalog.with_digests_of(track, *IN_CORPUS):
                return Names()
            taken.update(other.id for other in catalog.named(source, PRESENT) if track)
        return Names.of(track.source for track in catalog.among(taken))

    def lacking(self) -> Names:
        """None for a folder that has moved, also if some of its tracks have changed since."""
        catalog = self._catalog
        if not catalog.count(*IN_CORPUS):  # format 1, with nothing but names left
            has_a_name = any(catalog.named(source) for source, _ in self._identified())
            return Names.of(() if has_a_name else (track.source for track in catalog.tracks()))
        kept, name_is_taken, has_new_music = IdSet(), IdSet(), False
        for source, track in self._identified():
            if track and (same := catalog.with_digests_of(track, *IN_CORPUS)):
                kept.update(other.id for other in same)
            elif not (track and catalog.with_digests_of(track, *KNOWN)):
                has_new_music = True
                name_is_taken.update(other.id for other in catalog.named(source, PRESENT))
        lost = IdSet(number for number in catalog.ids(PRESENT) if number not in kept)
        # A track that is still in the first folder has not changed, whatever has its name here.
        first = store_at(folder_of(location(catalog.header.music)))
        displaces = any(first.stat(catalog[number].unit) for number in name_is_taken if number in lost)
        if kept and not displaces and (len(kept) >= len(lost) or not has_new_music):
            return Names()
        return Names.of(track.source for track in (catalog.among(lost) if lost else catalog.tracks(*IN_CORPUS)))


def _stem(source: str) -> str:
    return os.path.splitext(source.rpartition("/")[2])[0]
