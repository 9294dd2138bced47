"""What a run of `mert prepare` has done, for the terminal and for `left_out.csv`."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.core.files import csv_text
from mert_plugin.core.parallel import batches
from mert_plugin.data.catalog import (
    ARCHIVE,
    DUPLICATE,
    IN_CORPUS,
    IN_MANIFESTS,
    MISSING,
    PRESENT,
    REPLACED,
    SEGMENT,
    UNUSABLE,
)
from mert_plugin.prepare.pending import PendingCorpus
from mert_plugin.prepare.reconcile import Changes, Names

REPORT = "left_out.csv"


@dataclass(frozen=True)
class Shape:
    """What a launch has to know about a corpus."""

    shards: int
    longest_samples: dict[str, int]  # of a clip, for each split that has clips


@dataclass(frozen=True)
class Summary:
    is_new: bool
    tracks: int
    segments: int
    samples: int
    changes: Changes
    left_out: Names
    used_in_part: Names
    older_copies: Names  # were in the manifests before they were known to be copies
    others: Counter[str]  # files that are not music, by suffix
    replaced: int  # tracks whose earlier segments are still stored
    without_artist: int  # under --group-by artist
    shape: Shape


def _left_out(draft: PendingCorpus) -> Iterator[tuple[str, str]]:
    tracks = draft.record.tracks
    for track in tracks.each(f"state IN ('{DUPLICATE}', '{UNUSABLE}', '{ARCHIVE}') OR omitted != ''"):
        original = (
            tracks.first(f"content = ? AND state = '{PRESENT}'", track.content) if track.state == DUPLICATE else None
        )
        if reason := f"a copy of {original.source}" if original else track.left_out or track.reason:
            yield track.source, reason
    yield from draft.listing.skipped() if draft.listing else ()


def _used_in_part(draft: PendingCorpus) -> Iterator[tuple[str, str]]:
    for track in draft.record.tracks.each(f"{IN_MANIFESTS} AND state = '{PRESENT}' AND details != ''"):
        remarks = [track.damage, f"{track.silent_segments} silent segments" * bool(track.silent_segments)]
        yield from ((track.source, f"{remark}; the rest is kept") for remark in remarks if remark)


def _older_copies(draft: PendingCorpus) -> Iterator[tuple[str, str]]:
    for track in draft.record.tracks.each(f"{IN_MANIFESTS} AND copy_of != ''"):
        original = draft.record.tracks.first(f"content = ? AND {IN_CORPUS}", track.copy_of)
        leak = ", which is in the other split" * bool(original and original.split != track.split)
        yield track.source, f"{track.reason}{leak}; kept until --prune"


def write_report(draft: PendingCorpus, path: Path) -> None:
    missing = draft.record.tracks.each(f"state = '{MISSING}' AND omitted = ''")
    rows = itertools.chain(
        [("file", "reason")],
        *(rows_of(draft) for rows_of in (_left_out, _used_in_part, _older_copies)),
        ((track.source, "missing; its segments are kept") for track in missing),
    )
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        file.writelines(map(csv_text, batches(rows, 1000)))


def summarise(draft: PendingCorpus) -> Summary:
    tracks, database = draft.record.tracks, draft.record.database
    count, size, samples = database.run(
        f"SELECT count(*), sum(length(segments)), sum(samples) FROM tracks WHERE {IN_MANIFESTS}"
    ).fetchone()
    others = Counter(draft.listing.others if draft.listing else ())
    for archive in tracks.each(f"state = '{ARCHIVE}'") if draft.listing else ():
        others.update(archive.others)
    longest = {
        split: max(samples for _, samples in track.segments)
        for split in ("train", "valid")
        if (track := tracks.first(f"{IN_MANIFESTS} AND split = ? ORDER BY samples DESC", split))
    }
    named = [Names.of(map(": ".join, rows_of(draft))) for rows_of in (_left_out, _used_in_part, _older_copies)]
    return Summary(
        is_new=draft.old.stored is None,
        tracks=count,
        segments=size // SEGMENT.size,
        samples=samples,
        changes=draft.changes,
        left_out=named[0],
        used_in_part=named[1],
        older_copies=named[2],
        others=others,
        replaced=tracks.count(f"state = '{REPLACED}'"),
        without_artist=tracks.count(f"{IN_MANIFESTS} AND trim(artist) = ''")
        if draft.header.group_by == "artist"
        else 0,
        shape=Shape(draft.header.shards, longest),
    )
