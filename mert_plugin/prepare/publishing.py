"""Publishing a new state of a corpus, all at one moment."""

import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mert_plugin.config.run import shard_names
from mert_plugin.config.task import teacher_name
from mert_plugin.core.errors import listed
from mert_plugin.core.files import digest, read_json, unused_name, write_json
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.data import packs as writer
from mert_plugin.data.catalog import (
    DUPLICATE,
    IN_CORPUS,
    IN_MANIFESTS,
    MANIFEST_ORDER,
    SEGMENT,
    Track,
    TrackTable,
    segment_rows,
)
from mert_plugin.data.catalog_header import FINGERPRINTS_FOLDER, PACKED_MARKER, PARTS_FOLDER, Header, read_published
from mert_plugin.data.generations import (
    FILES,
    GENERATIONS,
    INDEXES,
    LABELS,
    PACKS,
    RECORD,
    Generation,
    Pack,
    publish,
    read_generation,
)
from mert_plugin.data.layout import Layout
from mert_plugin.data.packs import TRACK, write_index
from mert_plugin.data.provenance import LABELS_RECORD, TEACHERS_FOLDER
from mert_plugin.data.unpacked import Manifest
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination, Transaction
from mert_plugin.prepare.labelling import (
    ClipTable,
    Labelling,
    PackLabelling,
    StoredLabels,
    clips_of_manifest,
    clips_of_rows,
    training_clips,
)
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.pending import RANKS_FOLDER, PendingCorpus
from mert_plugin.prepare.segments import PackSegmentWriter, in_pack
from mert_plugin.prepare.summary import REPORT, write_report
from mert_plugin.teachers import CORPUS_TEACHERS, TeacherModel

logger = logging.getLogger(__name__)


# Removing what a corpus no longer needs, once its new state is published.


def names_in(destination: Destination, *folders: str) -> set[str]:
    return {entry.name for folder in folders for entry in destination.store.list(folder)}


def outdated_record_files(destination: Destination, draft: PendingCorpus, header: Header) -> set[str]:
    """Those of the record before this one stay, because another command may be reading it."""
    return names_in(destination, PARTS_FOLDER, FINGERPRINTS_FOLDER) - header.files() - draft.record.header.files()


def remove(destination: Destination, names: Iterable[str]) -> None:
    for name in sorted(names):
        destination.store.delete(name)


def remove_notes(destination: Destination, draft: PendingCorpus) -> None:
    if draft.scan is not None:
        remove(destination, [*draft.scan.notes, *names_in(destination, RANKS_FOLDER)])


def may_delete_audio(destination: Destination) -> bool:
    if is_read := destination.has_readers():
        logger.warning("A run is reading %s, so no audio is deleted. Give --prune after it.", destination.location)
    return not is_read


def remove_unused_folders(data: Path, tracks: TrackTable) -> None:
    for group in (data / AUDIO_FOLDER).glob("??"):
        for folder in list(group.iterdir()):
            if not tracks.count("place = ?", f"{group.name}/{folder.name}"):
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            group.rmdir()


# Publishing a corpus whose segments are files of their own: manifests, text labels and dictionaries.

_MOST_OPEN_FILES = 256
Teachers = dict[str, TeacherModel | None]
Usage = list[dict[str, list[int]]]  # for each teacher and each of its label sets, how often each code occurs


def earlier_teachers(home: Path) -> list[str]:
    """The teachers that a corpus has. They label all new audio, or their labels would go out of date."""
    names = dict.fromkeys([*CORPUS_TEACHERS, *map(teacher_name, _identities(home))])
    return [name for name in names if (home / TEACHERS_FOLDER / name).is_dir()]


def _identities(data: Path) -> dict[str, str]:
    return dict(read_json(data / LABELS_RECORD).get("teachers", {})) if (data / LABELS_RECORD).is_file() else {}


def _split_names(draft: PendingCorpus) -> list[str]:
    return ["train", "valid", *(shard_names("train", draft.header.shards) if draft.header.shards else [])]


def _rows(draft: PendingCorpus, split: str) -> Iterator[Any]:
    """The name and the samples of each segment of `train`, `valid` or a shard."""
    base, *shard = split.split("_")
    sql = f"SELECT place, codec, segments FROM tracks WHERE {IN_MANIFESTS} AND split = ? ORDER BY {MANIFEST_ORDER}"
    rows = (row for columns in draft.record.database.run(sql, base) for row in segment_rows(*columns))
    return itertools.islice(rows, int(shard[0]), None, int(shard[1])) if shard else rows


def publish_unpacked(
    destination: Destination, data: Path, draft: PendingCorpus, teachers: Teachers, share: RankInfo, prune: bool
) -> Usage:
    teachers = teachers | {name: None for name in earlier_teachers(data) if name not in teachers}
    splits = (
        (name, clips_of_rows(data / AUDIO_FOLDER, _rows(draft, name))) for name in _split_names(draft) if teachers
    )
    clips = ClipTable(destination.new_scratch(), splits)
    labellings = [Labelling(data, name, model, clips, share) for name, model in teachers.items()]
    header = draft.record.save(draft.header)
    with destination.holding():
        now, tracks = read_published(destination.store), draft.record.tracks
        fresh = tracks.each(f"{IN_CORPUS} AND place IN (SELECT place FROM found)")
        if (now != draft.old and now.stored != header.as_json()) or not all(map(draft.storeroom.is_whole, fresh)):
            raise destination.overtaken()
        outdated = outdated_record_files(destination, draft, header) if now.stored != header.as_json() else set()
        draft.record.files.upload(header.files() - draft.record.header.files())
        transaction = Transaction(data)
        write_json(transaction.staged / RECORD, header.as_json())
        write_report(draft, transaction.staged / REPORT)
        _write_manifests(draft, transaction.staged)
        _retire_labels(data, _split_names(draft), transaction, [label for each in labellings for label in each.counts])
        _commit(data, transaction, labellings)
        remove(destination, outdated)
        remove_notes(destination, draft)
        if prune and may_delete_audio(destination):
            remove_unused_folders(data, tracks)
            for labelling in labellings:
                labelling.prune()
        second_cuts = "SELECT place FROM found WHERE place != '' AND place NOT IN (SELECT place FROM tracks)"
        for (place,) in draft.record.database.run(second_cuts) if not prune else ():  # two ranks had the same samples
            shutil.rmtree(data / AUDIO_FOLDER / place, ignore_errors=True)
    return [labelling.counts for labelling in labellings]


def label_manifests(destination: Destination, data: Path, teachers: Teachers, share: RankInfo) -> Usage:
    """Labels the manifests that are there, also those of another tool."""
    layout = Layout(data, data)
    with destination.holding():
        old = read_published(destination.store)
        splits = ((name, clips_of_manifest(Manifest(layout.manifest(name)))) for name in layout.splits_found())
        clips = ClipTable(destination.new_scratch(), splits)
    labellings = [Labelling(data, name, model, clips, share) for name, model in teachers.items()]
    with destination.holding():
        if read_published(destination.store) != old:
            raise destination.overtaken()
        _commit(data, Transaction(data), labellings)
    return [labelling.counts for labelling in labellings]


def _write_manifests(draft: PendingCorpus, folder: Path) -> None:
    for split in ("train", "valid"):
        with open(folder / f"{split}.tsv", "w", encoding="ascii") as file:
            file.write(f"{AUDIO_FOLDER}\n")
            file.writelines(f"{name}\t{samples}\n" for name, samples in _rows(draft, split))
    shards = _split_names(draft)[2:]
    for first in range(0, len(shards), _MOST_OPEN_FILES):
        with ExitStack() as stack, open(folder / "train.tsv", "rb") as train:
            paths = (folder / f"{name}.tsv" for name in shards[first : first + _MOST_OPEN_FILES])
            files, root = (
                {first + n: stack.enter_context(open(path, "wb")) for n, path in enumerate(paths)},
                next(train),
            )
            for shard in files.values():
                shard.write(root)
            for row, line in enumerate(train):
                if row % len(shards) in files:
                    files[row % len(shards)].write(line)


def _commit(data: Path, transaction: Transaction, labellings: Sequence[Labelling]) -> None:
    for labelling in labellings:
        labelling.stage(transaction.staged)
    if identities := {label: each.identity for each in labellings for label in each.counts}:
        write_json(transaction.staged / LABELS_RECORD, {"teachers": _identities(data) | identities})
    transaction.commit()
    for labelling in labellings:
        labelling.note_as_written()


def _retire_labels(data: Path, splits: list[str], transaction: Transaction, labels: list[str]) -> None:
    """Removes the files of shards that are gone, and sets aside other tools' labels for manifests that change."""
    layout = Layout(data, data)
    counts = layout.shard_counts_found("train")
    gone = [name for count in counts for name in shard_names("train", count) if name not in splits]
    transaction.removed |= {f"{split}.tsv" for split in gone}
    foreign = []
    for split in [*gone, *(split for split in splits if transaction.differs(f"{split}.tsv"))]:
        for form in (layout, Layout(data, data, numpy_labels=True)):
            for label in form.labels_found(split):
                if label not in labels or form.numpy_labels:
                    foreign.append(form.labels(split, label))
                elif split in gone:
                    transaction.removed.add(form.labels(split, label).name)
    if foreign:  # they would be taken for labels of the new clips
        (aside := unused_name(data / "outdated_labels")).mkdir()
        for file in (*foreign, *map(layout.manifest, layout.splits_found())):
            shutil.copyfile(file, aside / file.name)
        transaction.removed |= {file.name for file in foreign}
        names = listed((file.name for file in foreign), 4)
        logger.warning("Labels from another tool no longer fit the manifests, and move to %s: %s.", aside, names)


# Moving tracks into new packs: out of folders, and out of packs that also hold audio that is no longer used.

MOVES_FOLDER = f"{CUTS_FOLDER}/moves"  # names the pack that each group of tracks has been copied to
_SAMPLE_BYTES = {"flac": 1.2, "pcm": 2.0}  # for music, roughly
_MOST_TRACKS = 50_000


def move_into_packs(
    destination: Destination, draft: PendingCorpus, labels: StoredLabels, share: RankInfo, prune: bool
) -> None:
    """Every rank forms the same groups, copies its own share of them, and then makes sure of the rest."""
    tracks, database = draft.record.tracks, draft.record.database
    database.run("CREATE TABLE to_empty (place PRIMARY KEY)")
    used = (
        f"SELECT place, sum(length(segments)) FROM tracks WHERE {IN_CORPUS} AND place LIKE '{PACKS}/%' GROUP BY place"
    )
    for place, size in database.run(used).fetchall() if prune else ():
        if size // SEGMENT.size < draft.storeroom.reader(place).pack.segments:
            database.run("INSERT INTO to_empty VALUES (?)", place)
    condition = f"{IN_CORPUS} AND (place NOT LIKE '{PACKS}/%' OR place IN to_empty)"
    if not (count := tracks.count(condition)):
        return
    mover = _Mover(destination, draft, labels, share)
    for number, group in enumerate(_groups(tracks.each(condition), labels)) if share.ranks > 1 else ():
        if number % share.ranks == share.rank:
            mover.pack_of(group, share.rank)
    with tqdm(desc="Packing", total=count, unit="track", mininterval=1, delay=1) as bar:
        for number, group in enumerate(_groups(tracks.each(condition), labels)):
            pack, first = mover.pack_of(group, number % share.ranks), 0
            for track in group:
                segments = in_pack(track, pack.file, first).segments
                for each in (track, *tracks.all(f"content = ? AND state = '{DUPLICATE}'", track.content)):
                    tracks.update(each, segments=segments)
                first += len(segments)
            bar.update(len(group))


def _groups(tracks: Iterator[Track], labels: StoredLabels) -> Iterator[list[Track]]:
    """Each fills about one pack. Tracks that have labels are kept apart from those that a teacher has yet to label."""
    groups: dict[bool, list[Track]] = {True: [], False: []}
    sizes = dict.fromkeys(groups, 0.0)
    for track in tracks:
        groups[kind := labels.has(track)].append(track)
        sizes[kind] += track.samples * _SAMPLE_BYTES[track.codec]
        if sizes[kind] >= writer.PACK_BYTES or len(groups[kind]) >= _MOST_TRACKS:
            yield groups[kind]
            groups[kind], sizes[kind] = [], 0.0
    yield from filter(None, groups.values())


class _Mover:
    def __init__(self, destination: Destination, draft: PendingCorpus, labels: StoredLabels, share: RankInfo) -> None:
        self._destination, self._store, self._storeroom = destination, destination.store, draft.storeroom
        self._labels, self._share = labels, share

    def _noted(self, note: str) -> Pack | None:
        try:
            pack = Pack(*json.loads(self._store.read(note)))
        except FileNotFoundError:
            return None
        if self._storeroom.adopt(pack):
            return pack
        self._store.delete(note)
        return None

    def pack_of(self, group: list[Track], owner: int) -> Pack:
        """Copies the tracks, unless an earlier run or another rank has done so."""
        key = digest([(track.content, track.segments) for track in group], self._labels.teachers)
        note = f"{MOVES_FOLDER}/{key}.json"
        with self._destination.lock(f"packing-{owner}"):
            while (pack := self._noted(note)) is None:
                if not self._store.create(note, json.dumps(own := self._copy(group)).encode()):
                    for name in (own.file, *(teacher.file(own) for teacher in self._labels.teachers.values())):
                        self._store.delete(name)  # without locks, another rank may have been first
        return pack

    def _copy(self, group: list[Track]) -> Pack:
        with self._destination.working(self._share.rank) as work:
            shelf = PackSegmentWriter(self._store, self._storeroom, work)
            try:
                contents = in_threads(
                    lambda track: list(self._storeroom.contents(track)), group, self._share.threads, 2
                )
                for track, own in zip(group, contents):
                    shelf.put_contents(track, own)
                pack = shelf.finish()
            finally:
                shelf.discard()
        assert pack is not None
        samples = [samples for track in group for _, samples in track.segments]
        for teacher in self._labels.teachers.values() if self._labels.has(group[0]) else ():
            codes = (each for track in group for each in self._labels.codes(track, teacher))
            writer.write_labels(self._store, pack, teacher, samples, codes)
        return pack


# Publishing a packed corpus. All its files are written first, and one new generation then makes them the corpus.


def publish_packed(
    destination: Destination, draft: PendingCorpus, teachers: Teachers, share: RankInfo, prune: bool
) -> Usage:
    store, record, old = destination.store, draft.record, draft.old.generation or Generation()
    stored = StoredLabels(destination, draft)
    move_into_packs(destination, draft, stored, share, prune)
    packs = _packs_in_use(draft, old)
    indexes = {split: _index(draft, split, packs) for split in ("train", "valid")}

    earlier = [*stored.teachers, *earlier_teachers(destination.teachers_home)]
    teachers = teachers | {name: None for name in earlier if name not in teachers}
    labellings = {name: PackLabelling(destination, name, stored, packs) for name in teachers}
    training = training_clips(destination, packs, indexes["train"])
    labels = {name: labelling.label(teachers[name], training, share) for name, labelling in labellings.items()}
    header = record.save(draft.header)

    with destination.holding():
        new = replace(
            old,
            packs=packs,
            splits={split: write_index(store, index) for split, index in indexes.items()},
            shards=header.shards,
            teachers=labels,
            files={name: file for labelling in labellings.values() for name, file in labelling.files().items()},
            record=header.as_json(),
        )
        # What is listed before we publish cannot belong to a writer that succeeds after us.
        garbage = outdated_record_files(destination, draft, header) if new != old else set()
        unused = set()
        if deletes_audio := prune and may_delete_audio(destination):
            unused = names_in(destination, PACKS, LABELS, INDEXES, FILES, GENERATIONS) - new.stored_names()
        if new != old or garbage or unused:
            record.files.upload(header.files() - record.header.files())
            if not _publish(destination, draft, new):
                garbage = set()
            elif unused and may_delete_audio(destination):  # a run may have begun on the old generation since
                garbage |= unused
        remove_notes(destination, draft)
        remove(destination, names_in(destination, MOVES_FOLDER))
        remove(destination, garbage)
        _finish_folder(destination, draft, new, deletes_audio)
    return [labelling.counts for labelling in labellings.values()]


def _publish(destination: Destination, draft: PendingCorpus, new: Generation) -> bool:
    """False if another rank has published the same."""
    draft.storeroom.look_again()
    is_unpacked_as_before = new.number or read_published(destination.store) == draft.old
    is_whole = all(pack.file in draft.storeroom.packs for pack in new.packs)
    if is_whole and is_unpacked_as_before and publish(destination.store, new):
        return True
    now = read_generation(destination.store)
    if now is None or (now.record, now.teachers) != (new.record, new.teachers):
        raise destination.overtaken()
    return False


def _packs_in_use(draft: PendingCorpus, old: Generation) -> list[Pack]:
    places = f"SELECT DISTINCT place FROM tracks WHERE place > '{PACKS}/' AND place < '{PACKS}0'"
    used = {place for (place,) in draft.record.database.run(places)} & draft.storeroom.packs.keys()
    kept = [pack for pack in old.packs if pack.file in used]
    return kept + [draft.storeroom.packs[place] for place in sorted(used - {pack.file for pack in kept})]


def _index(draft: PendingCorpus, split: str, packs: list[Pack]) -> np.ndarray:
    positions = {pack.file: position for position, pack in enumerate(packs)}

    def row(place: str, segments: bytes, content: str) -> tuple[int, ...]:
        if place not in positions:
            draft.storeroom.reader(place)  # which says that it is missing
        first, last = SEGMENT.unpack_from(segments), SEGMENT.unpack_from(segments, len(segments) - SEGMENT.size)
        return positions[place], first[0], len(segments) // SEGMENT.size, first[1], last[1], int(content, 16)

    sql = f"SELECT place, segments, content FROM tracks WHERE {IN_MANIFESTS} AND split = ? ORDER BY {MANIFEST_ORDER}"
    return np.fromiter((row(*columns) for columns in draft.record.database.run(sql, split)), TRACK)


def _finish_folder(destination: Destination, draft: PendingCorpus, new: Generation, deletes_audio: bool) -> None:
    """Writes the files that only people read, and removes those of the unpacked corpus that this one was."""
    store, data = destination.store, destination.folder
    staged = (transaction := Transaction(data)).staged if data else destination.new_scratch()
    write_json(staged / RECORD, PACKED_MARKER)
    if draft.listing is not None:
        write_report(draft, staged / REPORT)
    if data is None:
        for path in staged.iterdir():
            store.write(path.name, path)
        return
    layout = Layout(data, data)
    shards = [name for count in layout.shard_counts_found("train") for name in shard_names("train", count)]
    splits, labels = ["train", "valid", *shards], [label for each in new.teachers.values() for label in each.sets]
    files = [*map(layout.manifest, splits), *map(layout.dictionary, labels), data / LABELS_RECORD]
    files += [layout.labels(split, label) for split in splits for label in labels]
    if transaction.differs(RECORD):  # otherwise any such files are the user's
        transaction.removed |= {file.name for file in files if file.exists()}
    transaction.commit()
    # Other manifests in the folder may name the segments' files, so then these stay until --prune.
    if (data / AUDIO_FOLDER).is_dir() and (
        deletes_audio or (not layout.splits_found() and may_delete_audio(destination))
    ):
        _remove_unpacked_files(data, draft)


def _remove_unpacked_files(data: Path, draft: PendingCorpus) -> None:
    for folder in [data / ".index", *data.glob(f"{TEACHERS_FOLDER}/*/codes-*")]:
        shutil.rmtree(folder, ignore_errors=True)
    remove_unused_folders(data, draft.record.tracks)
    with suppress(OSError):
        (data / AUDIO_FOLDER).rmdir()
