"""From a source to the corpus that it would give. Nothing that a reader sees changes here."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog import (
    ARCHIVE,
    IN_CORPUS,
    IN_MANIFESTS,
    SEGMENT,
    UNUSABLE,
    Catalog,
    Track,
    names_under,
    slot_of,
)
from mert_plugin.data.catalog_header import Header, Published
from mert_plugin.dsp.fingerprints import fingerprint_of
from mert_plugin.prepare.copies import add_fingerprints, exclude, find_copies, related_in_validation
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination
from mert_plugin.prepare.migration import open_any_record
from mert_plugin.prepare.origin import refuse_other_music
from mert_plugin.prepare.reconcile import Changes, Names, reconcile
from mert_plugin.prepare.scan import Scan
from mert_plugin.prepare.segments import SegmentStore
from mert_plugin.prepare.settings import Settings, refuse_other_folders, refuse_overlap
from mert_plugin.prepare.sources import Listing
from mert_plugin.prepare.splits import Grouping, assign_splits

RANKS_FOLDER = f"{CUTS_FOLDER}/ranks"  # shows which ranks have started and finished cutting their shares
_POLL_SECONDS = 2
_MOST_IDLE_SHARES = 16
_START_SECONDS = 60  # how long to wait for a rank that has not begun to cut


@dataclass
class PendingCorpus:
    old: Published
    record: Catalog
    header: Header  # the new settings
    storeroom: SegmentStore
    is_packed: bool
    listing: Listing | None = None  # both None for a run without a source
    scan: Scan | None = None
    changes: Changes = field(default_factory=Changes)


def _open(destination: Destination, settings: Settings, stack: ExitStack) -> PendingCorpus:
    old = destination.published()
    record = open_any_record(destination, old)
    stack.callback(record.close)
    # The ids of the tracks that one step of the planning leaves for the next.
    for table in ("unsettled", "unmatched", "unchecked", "entering"):
        record.database.run(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY)")
    record.database.run("CREATE TABLE related (id, other, holds_other)")
    is_packed = settings.pack or old.generation is not None or destination.folder is None
    return PendingCorpus(
        old, record, settings.applied_to(record.header), SegmentStore(destination, old.generation), is_packed
    )


def _survey(
    source: Location, destination: Destination, settings: Settings, share: RankInfo, stack: ExitStack
) -> PendingCorpus:
    """Lists the source, and finds what is to be done for one share of it."""
    refuse_overlap(source, destination.location)
    while True:
        draft = _open(destination, settings, stack)
        record, listing = draft.record, Listing(source, draft.record.database)
        if record.header.music != str(source):
            _refuse_no_music(listing)
        if draft.old.stored is None:
            try:
                refuse_other_folders(source, destination)
            except UserError:
                if destination.published().stored is None:  # otherwise another rank has just written those files
                    raise
        if share.ranks == 1:
            record.load_all()
        elif own := listing.share(share.rank, share.ranks):
            record.load_slots(*(slot_of(listing.unit(position).name) for position in (own[0], own[-1])))
        refuse_other_music(destination, record, listing, settings.prune, share)
        header = replace(draft.header, music=str(source))
        scan = Scan(destination, record, listing, draft.storeroom, header, share, draft.old.is_before(4))
        if destination.published() == draft.old:  # otherwise its notes may have been removed as we read them
            return replace(draft, header=header, listing=listing, scan=scan)


def _refuse_no_music(listing: Listing) -> None:
    if listing.count:
        return
    if listing.has_corpus:
        raise UserError(f"{listing.source} holds a corpus and no other music. Give the music first, then DATA.")
    raise UserError(
        f"{listing.source} holds no audio files (WAV, FLAC, MP3, Ogg, Opus, AIFF, M4A), and no tar, zip or Parquet "
        "files. Check the path."
    )


def cut_share(source: Location, destination: Destination, settings: Settings, share: RankInfo, waits: bool) -> bool:
    """Cuts this rank's files, and returns whether all ranks have done so. With `waits`, it waits for those at work."""
    store, marks, idle = destination.store, "", 0

    def names() -> list[str]:
        return [entry.name.rpartition("/")[2] for entry in store.list(marks)]

    for part in share.with_absent(names):
        if marks:
            store.write(f"{marks}/{share.mark(part)}", b"")
        with ExitStack() as stack:
            draft = _survey(source, destination, settings, part, stack)
            assert draft.scan is not None
            if not marks:
                marks = f"{RANKS_FOLDER}/{digest(draft.old, asdict(draft.header), share.ranks)}"
                store.write(f"{marks}/{share.mark(part)}", b"")
            idle = 0 if draft.scan.has_work else idle + 1
            if idle > _MOST_IDLE_SHARES and all(n.endswith(f"-by-{share.rank}") for n in names() if "-by-" in n):
                return True  # little is new, so one look at the whole source is quicker than one for each share
            with destination.working(part.rank) as work:
                store.write(f"{marks}/started-{part.rank}", b"")
                draft.scan.cut(draft.is_packed, work)
                store.write(f"{marks}/done-{part.rank}", b"")

    def count(mark: str) -> int:
        return sum(name.startswith(f"{mark}-") for name in names())

    for rank in share.turns() if waits else ():
        with destination.lock(f"audio-{rank}"):
            pass
    # Under torchrun alone every rank is running, and all are stopped if one fails. A Slurm array promises neither.
    if waits and share.together == share.ranks:
        latest_start = time.monotonic() + _START_SECONDS
        while 0 < (done := count("done")) < share.ranks:  # the rank that publishes removes the marks
            if count("started") <= done and time.monotonic() > latest_start:
                break
            time.sleep(_POLL_SECONDS)
    return count("done") == share.ranks


def draft_corpus(
    source: Location | None, destination: Destination, settings: Settings, share: RankInfo, stack: ExitStack
) -> PendingCorpus:
    """Without a source, the tracks stay as they are. The draft is of use until `stack` closes."""
    if source is None:
        draft = _open(destination, settings, stack)
        draft.record.load_all()
    else:
        draft = _survey(source, destination, settings, replace(share, rank=0, ranks=1), stack)
    record, scan, storeroom = draft.record, draft.scan, draft.storeroom
    if draft.listing is not None and settings.prune:
        _refuse_blind_pruning(record, draft.listing)
    if scan is not None:
        with destination.working(share.rank) as work:
            scan.cut(draft.is_packed, work)
        scan.mark_unsettled()
        draft.changes = reconcile(record.tracks, scan.found, lambda t: storeroom.existing(t.segments), settings.prune)

    def fingerprint(track: Track) -> bytes:
        stored = scan.fingerprint(track) if scan else None
        return stored or fingerprint_of(storeroom.samples(track), SAMPLE_RATE_HZ).to_bytes()

    add_fingerprints(record, fingerprint, share.threads)
    exclude(record, settings.excluded)
    find_copies(record, settings.prune, rechecks=draft.old.is_before(4))
    grouping, is_new_grouping = Grouping(draft.header.group_by), draft.header.group_by != record.header.group_by
    draft.changes.withdrawn = assign_splits(
        record.tracks, grouping, is_new_grouping, lambda: related_in_validation(record)
    )
    _refuse_too_little(record, draft.header.shards)
    return draft


def _refuse_blind_pruning(record: Catalog, listing: Listing) -> None:
    for folder, reason in listing.skipped():
        inside = (b"", b"\xff") if folder == "." else names_under(folder)
        if reason.startswith("unreadable") and record.tracks.first(
            f"source > ? AND source < ? AND {IN_CORPUS}", *inside
        ):
            raise UserError(
                f"{listing.source / folder} is {reason}, so --prune would delete its tracks. Nothing was changed. "
                "Make it readable, or remove it."
            )


def _refuse_too_little(record: Catalog, shards: int) -> None:
    tracks = record.tracks
    size = record.database.value(f"SELECT sum(length(segments)) FROM tracks WHERE {IN_MANIFESTS} AND split = 'train'")
    if not size:
        unused = tracks.each(f"state IN ('{UNUSABLE}', '{ARCHIVE}') OR omitted != ''")
        reasons = Names.of(f"{t.source} ({t.left_out or t.reason})" for t in unused if t.left_out or t.reason)
        others = sum((Counter(track.others) for track in tracks.each(f"state = '{ARCHIVE}'")), Counter[str]())
        if others and not reasons.count:
            reasons.add(f"the archives hold no audio, only files of these kinds: {', '.join(sorted(others)[:10])}")
        purpose = " for training" if tracks.first(IN_MANIFESTS) else ""
        raise UserError(
            f"No track can be used{purpose}: {str(reasons) or 'none is left'}. Add music, or give other options. "
            "The corpus is as it was."
        )
    if shards > (segments := size // SEGMENT.size):
        raise UserError(f"--shards {shards} is more than the {segments} training segments. Give fewer.")
