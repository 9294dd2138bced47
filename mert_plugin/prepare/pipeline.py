"""One run of `mert prepare`, from top to bottom: cut, reconcile, split, label, and publish all at once.

Nothing that a reader sees changes before the last step. Only the `Storage` knows whether the corpus is packed.
"""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.stores import Outage
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import (
    FINGERPRINTS_FOLDER,
    PARTS_FOLDER,
    Cutting,
    Header,
    Published,
    read_published,
)
from mert_plugin.data.layout import Layout
from mert_plugin.data.provenance import saved_identity
from mert_plugin.data.tracks import IdSet
from mert_plugin.data.unpacked import Manifest
from mert_plugin.dsp.fingerprints import Fingerprint
from mert_plugin.prepare import refusals
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination, Transaction, open_destination
from mert_plugin.prepare.migration import catalog_of
from mert_plugin.prepare.packed import PackStorage
from mert_plugin.prepare.reconcile import add_fingerprints, exclude, find_copies, take_found
from mert_plugin.prepare.scan import Scan
from mert_plugin.prepare.sources import Listing
from mert_plugin.prepare.splits import Grouping, assign_splits
from mert_plugin.prepare.storage import CodeCounts, Labelling, Storage
from mert_plugin.prepare.summary import REPORT, Changes, Summary
from mert_plugin.prepare.unpacked import ClipList, FolderStorage, TextLabelling, commit_labels
from mert_plugin.teachers import CORPUS_TEACHERS, TeacherModel, is_known

_LONGEST_SEGMENT_SECONDS = 3600
_RANKS_FOLDER = f"{CUTS_FOLDER}/ranks"  # shows which ranks have started and finished cutting their shares
_POLL_SECONDS = 2
_MOST_IDLE_SHARES = 16
_START_SECONDS = 60  # how long to wait for a rank that has not begun to cut

Teachers = dict[str, TeacherModel | None]
Adopt = Callable[[Path], None]  # brings teachers from elsewhere into `teachers/` of a folder


@dataclass(frozen=True)
class Settings:
    """None keeps what the corpus was made with, or gives the default."""

    segment_seconds: float | None = None
    min_seconds: float | None = None
    shards: int | None = None
    prune: bool = False
    codec: str | None = None
    pack: bool = False
    group_by: str | None = None
    excluded: Sequence[tuple[str, Fingerprint, str]] = ()  # the name, fingerprint and file digest of a suite's clips

    def applied_to(self, old: Header) -> Header:
        given = {name: value for name in asdict(old.cutting) if (value := getattr(self, name)) is not None}
        cutting = replace(old.cutting, **given)
        if not 0.1 <= cutting.segment_seconds <= _LONGEST_SEGMENT_SECONDS:
            raise UserError(f"--segment must be between 0.1 and {_LONGEST_SEGMENT_SECONDS} seconds.")
        if self.min_seconds is None:
            cutting = replace(cutting, min_seconds=min(cutting.min_seconds, cutting.segment_seconds))
        if not 0 <= cutting.min_seconds <= cutting.segment_seconds:
            raise UserError(f"--min-seconds must be between 0 and --segment, which is {cutting.segment_seconds:g}.")
        if (shards := old.shards if self.shards is None else self.shards) < 0:
            raise UserError("--shards must be 0, for none, or more.")
        group_by = old.group_by if self.group_by is None else self.group_by
        return replace(
            old,
            cutting=Cutting(float(cutting.segment_seconds), float(cutting.min_seconds)),
            shards=shards,
            codec=self.codec or old.codec,
            group_by=Grouping(group_by).text,
        )


@dataclass(frozen=True)
class Prepared:
    summary: Summary | None  # None if only manifests were labelled
    usage: list[CodeCounts]  # for each teacher
    shards: int
    longest_samples: dict[str, int]  # of a clip, for each split that has clips


def build_corpus(
    source: Location | None,
    data: Location,
    settings: Settings,
    teachers: Teachers,
    share: RankInfo,
    adopt: Adopt = lambda home: None,
) -> Prepared | None:
    """None if another rank will finish the corpus. Without a source, an existing corpus is packed or labelled."""
    with open_destination(data) as destination:
        old, pipeline = destination.published(), _Pipeline(source, destination, settings, teachers, share, adopt)
        refusals.refuse_unfit_corpus(destination, old, source is not None, settings.pack)
        if source is None and destination.folder and not (settings.pack or old.generation):
            return pipeline.label_manifests(destination.folder)
        if source is not None and share.ranks > 1:
            has_labels = teachers or destination.teachers() or (old.generation and old.generation.teachers)
            if not pipeline.cut_share(waits=bool(has_labels)):
                return None
        try:
            return pipeline.run()
        except Outage:
            raise
        except UserError:
            if share.ranks == 1 or destination.published() == old:
                raise
        # Another rank of this job has published first, and may have removed files that this one was reading.
        return pipeline.run()


class _PendingCorpus(NamedTuple):
    old: Published
    catalog: Catalog
    header: Header  # the new settings
    storage: Storage
    scan: Scan | None = None  # None without a source


@dataclass(frozen=True)
class _Pipeline:
    source: Location | None
    destination: Destination
    settings: Settings
    teachers: Teachers
    share: RankInfo
    adopt: Adopt

    def run(self) -> Prepared:
        destination, prune, threads = self.destination, self.settings.prune, self.share.threads
        with ExitStack() as stack:
            old, catalog, header, storage, scan = pending = self._open(replace(self.share, rank=0, ranks=1), stack)
            changes, added = Changes(), IdSet()
            if scan:
                if prune:
                    refusals.refuse_blind_pruning(catalog, scan.listing)
                with destination.working(self.share.rank) as work:
                    scan.cut(work)
                added = take_found(catalog, storage, catalog.source_files.unseen_tracks(scan.pending), changes, prune)

            fingerprinted = add_fingerprints(catalog, storage, threads)
            exclude(catalog, self.settings.excluded)
            related = find_copies(catalog, added, fingerprinted, prune, rechecks=old.is_before(4))
            changes.withdrawn = assign_splits(catalog, Grouping(header.group_by), related)
            refusals.refuse_too_little(catalog, header.shards)

            destination.fetch_teachers(old.generation, requested=self.teachers)
            self.adopt(destination.teachers_home)
            # The teachers that a corpus has label all new audio, or their labels would go out of date.
            teachers = dict.fromkeys([*self.teachers, *storage.arrange(header, prune), *destination.teachers()])
            labellings = [self._label(storage.labelling(name)) for name in teachers]

            report, others = destination.new_scratch() / REPORT, scan.listing.others if scan else None
            summary = Summary(catalog, changes, others, header.group_by == "artist", report)
            self._publish(pending, report if scan else None)
            longest = {split: samples for split in ("train", "valid") if (samples := catalog.longest_segment(split))}
        return Prepared(summary, [labelling.counts for labelling in labellings], header.shards, longest)

    def _open(self, part: RankInfo, stack: ExitStack) -> _PendingCorpus:
        """Lists the source, and finds what is to be done for one `part` of it. That is of use until `stack` closes."""
        source, destination = self.source, self.destination
        if source is not None:
            refusals.refuse_overlap(source, destination.location)
        while True:
            catalog = stack.enter_context(closing(catalog_of(destination, old := destination.published())))
            header = self.settings.applied_to(catalog.header)
            is_packed = self.settings.pack or old.generation is not None or destination.folder is None
            storage = (PackStorage if is_packed else FolderStorage)(destination, old, catalog, self.share)
            if source is None:
                catalog.load_all()
                return _PendingCorpus(old, catalog, header, storage)
            listing = Listing(source, catalog.source_files)
            if catalog.header.music != str(source):
                refusals.refuse_no_music(listing)
            if old.stored is None:
                try:
                    refusals.refuse_other_folders(source, destination)
                except UserError:
                    if destination.published().stored is None:  # otherwise another rank has just written those files
                        raise
            if part.ranks == 1:
                catalog.load_all()
            elif own := listing.share(part.rank, part.ranks):
                catalog.load_range(listing[own[0]].name, listing[own[-1]].name)
            refusals.refuse_other_music(destination, catalog, listing, self.settings.prune, part)
            header = replace(header, music=str(source))
            scan = Scan(destination, catalog, listing, storage, header, part, rereads_archives=old.is_before(4))
            if destination.published() == old:  # otherwise its notes may have been removed as we read them
                return _PendingCorpus(old, catalog, header, storage, scan)

    def _label(self, labelling: Labelling) -> Labelling:
        """Imports torch only if there is something to label, or if the teacher may have changed."""
        name, destination = labelling.name, self.destination
        model, home = self.teachers.get(name), destination.teachers_home
        # The code of a user's teacher may have changed, and only that teacher can tell.
        is_fixed = model is None and (name in CORPUS_TEACHERS or not is_known(name))
        if is_fixed and labelling.is_current(_saved_identity(home, name) if name in CORPUS_TEACHERS else None):
            return labelling
        from mert_plugin.prepare.encoding import encoded, load_teacher

        teacher = load_teacher(home, name, model, labelling.training, self.share)
        if not destination.share_teacher(name):
            teacher = load_teacher(home, name, model, labelling.training, self.share)
        labelling.begin(teacher.identity, teacher.codebooks)
        for rank in self.share.turns():  # our own share; then we wait for the others', or do those of absent ranks
            with destination.lock(f"{name}-{rank}"):
                labelling.write(rank, functools.partial(encoded, teacher, share=self.share))
        labelling.end()
        return labelling

    def _publish(self, pending: _PendingCorpus, report: Path | None) -> None:
        destination, prune, (old, catalog, settings, storage, scan) = self.destination, self.settings.prune, pending
        header = catalog.save(settings)
        with destination.holding():
            if (now := read_published(destination.store)) != old and now.stored != header.as_json():
                raise destination.overtaken()
            # What is listed before we publish cannot belong to a writer that succeeds after us. The files of the
            # catalog before this one stay, because another command may be reading it.
            outdated = destination.names_in(PARTS_FOLDER, FINGERPRINTS_FOLDER) - header.files() - catalog.header.files()
            catalog.files.upload(header.files() - catalog.header.files())
            if storage.publish(header, report, prune):
                destination.remove(outdated)
            if scan:
                destination.remove([*scan.notes, *destination.names_in(_RANKS_FOLDER)])
            storage.clean_up(prune)

    def label_manifests(self, data: Path) -> Prepared:
        """Labels the manifests that are there, also those of another tool."""
        destination, layout = self.destination, Layout(data, data)
        self.adopt(data)
        with destination.holding():
            old, clips = read_published(destination.store), ClipList.of_manifests(destination.new_scratch(), layout)
        labellings = [TextLabelling(data, name, clips, self.share.ranks) for name in self.teachers]
        for labelling in labellings:
            self._label(labelling)
        with destination.holding():
            if read_published(destination.store) != old:
                raise destination.overtaken()
            commit_labels(data, Transaction(data), labellings)
        lengths = {split: Manifest(layout.manifest(split)).samples for split in layout.splits_found()}
        longest = {split: int(samples.max()) for split, samples in lengths.items() if len(samples)}
        shards = next(iter(layout.shard_counts_found("train")), 0)
        return Prepared(None, [labelling.counts for labelling in labellings], shards, longest)

    def cut_share(self, waits: bool) -> bool:
        """Cuts this rank's files, and returns whether all ranks have. With `waits`, it waits for those at work."""
        destination, store, share, marks, idle = self.destination, self.destination.store, self.share, "", 0

        def names() -> list[str]:
            return [entry.name.rpartition("/")[2] for entry in store.list(marks)]

        def count(mark: str) -> int:
            return sum(name.startswith(f"{mark}-") for name in names())

        for part in share.with_absent(names):
            if marks:
                store.write(f"{marks}/{share.mark(part)}", b"")
            with ExitStack() as stack:
                old, _, header, _, scan = self._open(part, stack)
                assert scan is not None
                if not marks:
                    marks = f"{_RANKS_FOLDER}/{digest(old, asdict(header), share.ranks)}"
                    store.write(f"{marks}/{share.mark(part)}", b"")
                idle = 0 if scan.pending else idle + 1
                if idle > _MOST_IDLE_SHARES and all(n.endswith(f"-by-{share.rank}") for n in names() if "-by-" in n):
                    return True  # little is new, so one look at the whole source is quicker than one for each share
                with destination.working(part.rank) as work:
                    store.write(f"{marks}/started-{part.rank}", b"")
                    scan.cut(work)
                    store.write(f"{marks}/done-{part.rank}", b"")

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


def _saved_identity(home: Path, teacher: str) -> str:
    """Empty if the teacher's files are missing or damaged."""
    with suppress(UserError, KeyError):
        return saved_identity(home, teacher) or ""
    return ""
