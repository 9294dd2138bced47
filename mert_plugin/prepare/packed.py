"""Writing a packed corpus. All its files are written first, and one new generation then makes them the corpus."""

import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mert_plugin.config.task import SAMPLE_RATE_HZ, SPECIAL_SYMBOLS, code_symbols, teacher_name
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import digest, write_json
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.data import packs
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import BYTES_PER_SAMPLE, PACKED_MARKER, Header, Published, read_published
from mert_plugin.data.generations import (
    FILES,
    GENERATIONS,
    INDEXES,
    LABELS,
    PACKS,
    RECORD,
    Generation,
    Pack,
    PackedLabels,
    publish,
    read_generation,
    read_stored_file,
    store_file,
)
from mert_plugin.data.labels import Labels, text_labels
from mert_plugin.data.layout import Layout, dictionary_text, natural_order, read_dictionary
from mert_plugin.data.packs import TRACK, PackedSegment, PackReader, PackWriter, SegmentRow, write_index, write_labels
from mert_plugin.data.provenance import LABELS_RECORD, TEACHERS_FOLDER, identities
from mert_plugin.data.tracks import DUPLICATE, Track, place_of, segment_name, segment_number
from mert_plugin.data.unpacked import Manifest
from mert_plugin.dsp.clips import ClipError
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination, Transaction
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.storage import CodeCounts, Encode, Storage, TrainingClips, lost_audio
from mert_plugin.prepare.unpacked import FolderStorage, shards_found, track_folder
from mert_plugin.teachers import CORPUS_HOP_SAMPLES

_MOVES_FOLDER = f"{CUTS_FOLDER}/moves"  # names the pack that each group of tracks has been copied to
_MOST_PACK_TRACKS = 50_000
_COUNTED_PACKS = 4  # a dictionary's counts only show how the codes are used, so a sample is enough


def _is_pack(place: str) -> bool:
    return place.endswith(".zip")


def _in_pack(track: Track, place: str, first: int) -> list[Any]:
    return [[segment_name(place, first + n, track.codec), samples] for n, (_, samples) in enumerate(track.segments)]


class PackStorage(Storage):
    """Many tracks share a pack. A local corpus that is being packed still has tracks in folders, too."""

    # `arrange` sets these.
    _earlier: "_EarlierLabels"
    _packs: list[Pack]  # those of the new generation
    _indexes: dict[str, np.ndarray]  # the `TRACK` rows of each split

    def __init__(self, destination: Destination, old: Published, catalog: Catalog, share: RankInfo) -> None:
        super().__init__(destination, old, catalog, share)
        self._store, self._folders = destination.store, FolderStorage(destination, old, catalog, share)
        self._generation = old.generation or Generation()
        self._sizes = {entry.name: entry.size for entry in self._store.list(PACKS)}
        self._whole: dict[str, Pack] = {}  # by file
        self.whole_places = self._whole.keys()
        for pack in self._generation.packs:
            self.accept(pack)
        self._writer: PackWriter | None = None
        self._open_pack, self._open_tracks = "", 0  # the file of the pack that is being written, and its tracks so far
        self._labellings: list[PackLabelling] = []
        self._unused: set[str] = set()  # the files that --prune deletes
        self._may_delete_audio = False

    def existing(self, segments: list[Any]) -> list[Any]:
        if _is_pack(place := place_of(segments)):
            return segments if place in self._whole or place == self._open_pack else []
        return self._folders.existing(segments)

    def contents(self, track: Track) -> Iterator[bytes]:
        if not _is_pack(track.place):
            return self._folders.contents(track)
        reader = self._reader(track.place)
        return (reader.content(reader.row(segment_number(name))) for name, _ in track.segments)

    def _pack(self, place: str) -> Pack:
        if place not in self._whole:
            raise self._lost(place)
        return self._whole[place]

    def _lost(self, place: str) -> UserError:
        return lost_audio(f"{self._store.location / place} is missing or cut short")

    def _reader(self, place: str) -> PackReader:
        return PackReader(self._store, self._pack(place), SAMPLE_RATE_HZ)

    def put(self, track: Track, folder: Path) -> Track:
        first = self._add(track, ((folder / name).read_bytes() for name, _ in track.segments), folder.parent)
        shutil.rmtree(folder)
        return replace(track, segments=_in_pack(track, self._open_pack, first))

    def _add(self, track: Track, contents: Iterable[bytes], scratch: Path) -> int:
        """Returns the number of its first segment in the open pack."""
        if self._writer is None:
            self._writer, self._open_tracks = PackWriter(self._store, scratch), 0
            self._open_pack = f"{PACKS}/{self._writer.id}.zip"
        stem = f"{self._open_tracks:05d}-{os.path.basename(track_folder(track.source))}"
        members = [segment_name(stem, segment_number(name), track.codec) for name, _ in track.segments]
        self._open_tracks += 1
        return self._writer.add_track(map(PackedSegment, members, contents, (n for _, n in track.segments))).first

    def should_flush(self) -> bool:
        if self._writer is None:
            return False
        return self._writer.size >= packs.PACK_BYTES or self._open_tracks >= _MOST_PACK_TRACKS

    def flush(self) -> Pack | None:
        if self._writer is None:
            return None
        pack, self._writer = self._writer.finish(), None
        self.accept(pack)
        return pack

    def accept(self, receipt: Any) -> bool:
        if receipt is None:  # its tracks are in folders, or have no new segments
            return True
        pack = Pack(*receipt)
        if pack.file not in self._sizes and (entry := self._store.stat(pack.file)):
            self._sizes[pack.file] = entry.size
        if is_whole := self._sizes.get(pack.file) == pack.size:
            self._whole[pack.file] = pack
        return is_whole

    def discard(self) -> None:
        if self._writer is not None:
            self._writer.discard()
            self._writer = None

    def arrange(self, settings: Header, prune: bool) -> Iterable[str]:
        self._earlier = _EarlierLabels(self._destination, self._old)
        self._move_into_packs(prune)
        used = self._catalog.packs() & self._whole.keys()
        kept = [pack for pack in self._generation.packs if pack.file in used]
        self._packs = kept + [self._whole[place] for place in sorted(used - {pack.file for pack in kept})]
        positions = {pack.file: position for position, pack in enumerate(self._packs)}

        def index(split: str) -> np.ndarray:
            try:
                return np.fromiter(((positions[pack], *row) for pack, row in self._catalog.index_rows(split)), TRACK)
            except KeyError as error:
                raise self._lost(error.args[0]) from None

        self._indexes = {split: index(split) for split in ("train", "valid")}
        return self._earlier.teachers

    def _move_into_packs(self, prune: bool) -> None:
        """Moves tracks out of folders; with `prune`, also out of packs that hold audio that is no longer used.

        Every rank forms the same groups, copies its own share of them, and then makes sure of the rest.
        """
        catalog, share = self._catalog, self._share
        in_use = catalog.segments_in_use() if prune else {}
        if not (ids := catalog.to_pack([place for place in in_use if in_use[place] < self._pack(place).segments])):
            return
        for number, group in enumerate(self._groups(ids)) if share.ranks > 1 else ():
            if number % share.ranks == share.rank:
                self._pack_of(group, share.rank)
        with tqdm(desc="Packing", total=len(ids), unit="track", mininterval=1, delay=1) as bar:
            for number, group in enumerate(self._groups(ids)):
                pack, first = self._pack_of(group, number % share.ranks), 0
                for track in group:
                    for each in (track, *catalog.with_content(track.content, DUPLICATE)):
                        catalog.update(each, segments=_in_pack(track, pack.file, first))
                    first += len(track.segments)
                bar.update(len(group))

    def _groups(self, ids: Sequence[int]) -> Iterator[list[Track]]:
        """Each fills about one pack. Tracks that have labels are kept apart from those that are yet to be labelled."""
        groups: dict[bool, list[Track]] = {True: [], False: []}
        sizes = dict.fromkeys(groups, 0.0)
        for track in map(self._catalog.__getitem__, ids):
            groups[kind := self._earlier.has(track)].append(track)
            sizes[kind] += track.samples * BYTES_PER_SAMPLE[track.codec]
            if sizes[kind] >= packs.PACK_BYTES or len(groups[kind]) >= _MOST_PACK_TRACKS:
                yield groups[kind]
                groups[kind], sizes[kind] = [], 0.0
        yield from filter(None, groups.values())

    def _pack_of(self, group: list[Track], owner: int) -> Pack:
        """Copies the tracks, unless an earlier run or another rank has done so."""
        teachers = self._earlier.teachers
        note = f"{_MOVES_FOLDER}/{digest([(track.content, track.segments) for track in group], teachers)}.json"
        with self._destination.lock(f"packing-{owner}"):
            while True:
                with suppress(FileNotFoundError):
                    if self.accept(noted := json.loads(self._store.read(note))):
                        return Pack(*noted)
                    self._store.delete(note)
                if not self._store.create(note, json.dumps(own := self._copy(group)).encode()):
                    # Without locks, another rank may have been first.
                    self._destination.remove([own.file, *(teacher.file(own) for teacher in teachers.values())])

    def _copy(self, group: list[Track]) -> Pack:
        """The labels move with the tracks, so that none changes."""
        with self._destination.working(self._share.rank) as work:
            try:
                contents = in_threads(lambda track: list(self.contents(track)), group, self._share.threads, 2)
                for track, own in zip(group, contents):
                    self._add(track, own, work)
                pack = self.flush()
            finally:
                self.discard()
        assert pack is not None
        samples = [samples for track in group for _, samples in track.segments]
        for teacher in self._earlier.teachers.values() if self._earlier.has(group[0]) else ():
            codes = (each for track in group for each in self._codes(track, teacher))
            write_labels(self._store, pack, teacher, samples, codes)
        return pack

    def _codes(self, track: Track, teacher: PackedLabels) -> list[np.ndarray]:
        """The codes [sets, labels] of each segment of a track that has labels."""
        if not _is_pack(track.place):
            return self._earlier.text_codes(track, teacher)
        reader = self._reader(track.place)
        rows = (reader.row(segment_number(name)) for name, _ in track.segments)
        return [reader.read_codes(teacher, row, 0, teacher.count(row.samples)) for row in rows]

    def labelling(self, teacher: str) -> "PackLabelling":
        index = self._indexes["train"]
        ends = np.cumsum(index["count"], dtype=np.int64)

        def clip(row: int) -> _PackedClip:
            track = index[position := int(np.searchsorted(ends, row, "right"))]
            reader = self._reader(self._packs[track["pack"]].file)
            number = int(track["first"]) + row - int(ends[position]) + int(track["count"])
            return _PackedClip(reader, reader.row(number))

        training = TrainingClips(int(ends[-1]), clip)
        self._labellings.append(
            PackLabelling(self._destination, teacher, self._earlier, self._packs, training, self._share)
        )
        return self._labellings[-1]

    def publish(self, header: Header, report: Path | None, prune: bool) -> bool:
        new = replace(
            self._generation,
            packs=self._packs,
            splits={split: write_index(self._store, index) for split, index in self._indexes.items()},
            shards=header.shards,
            teachers={labelling.name: labelling.labels for labelling in self._labellings},
            files={name: file for labelling in self._labellings for name, file in labelling.store_files().items()},
            record=header.as_json(),
        )
        unused: set[str] = set()
        self._may_delete_audio = prune and self._destination.may_delete_audio()
        if self._may_delete_audio:  # what is listed before we publish cannot belong to a writer that succeeds after us
            unused = self._destination.names_in(PACKS, LABELS, INDEXES, FILES, GENERATIONS) - new.stored_names()
        is_new = new != self._generation
        if is_published := bool(is_new or unused) and self._publish(new):
            self._unused = unused
        self._write_top_files(new, report)
        return is_new and is_published

    def _publish(self, new: Generation) -> bool:
        """False if another rank has published the same."""
        sizes = {entry.name: entry.size for entry in self._store.list(PACKS)}
        is_whole = all(sizes.get(pack.file) == pack.size for pack in new.packs)
        is_unpacked_as_before = new.number or read_published(self._store) == self._old
        if is_whole and is_unpacked_as_before and publish(self._store, new):
            return True
        now = read_generation(self._store)
        if now is None or (now.record, now.teachers) != (new.record, new.teachers):
            raise self._destination.overtaken()
        return False

    def _write_top_files(self, new: Generation, report: Path | None) -> None:
        """Writes the files that only people read, and removes those of the unpacked corpus that this one was."""
        data = self._destination.folder
        staged = (transaction := Transaction(data)).staged if data else self._destination.new_scratch()
        write_json(staged / RECORD, PACKED_MARKER)
        if report:
            shutil.copyfile(report, staged / report.name)
        if data is None:
            for path in staged.iterdir():
                self._store.write(path.name, path)
            return
        if transaction.differs(RECORD):  # otherwise any such files are the user's
            layout, labels = Layout(data, data), [label for each in new.teachers.values() for label in each.sets]
            splits = ["train", "valid", *shards_found(layout)]
            files = [*map(layout.manifest, splits), *map(layout.dictionary, labels), data / LABELS_RECORD]
            files += [layout.labels(split, label) for split in splits for label in labels]
            transaction.removed |= {file.name for file in files if file.exists()}
        transaction.commit()

    def clean_up(self, prune: bool) -> None:
        destination, data = self._destination, self._destination.folder
        destination.remove(destination.names_in(_MOVES_FOLDER))
        if self._unused and destination.may_delete_audio():  # a run may have begun on the old generation since
            destination.remove(self._unused)
        if data is None or not (data / AUDIO_FOLDER).is_dir():
            return
        # Other manifests in the folder may name the segments' files, so then these stay until --prune.
        if self._may_delete_audio or (not Layout(data, data).splits_found() and destination.may_delete_audio()):
            for folder in [data / ".index", *data.glob(f"{TEACHERS_FOLDER}/*/codes-*")]:
                shutil.rmtree(folder, ignore_errors=True)
            self._folders.remove_unused_folders()
            with suppress(OSError):
                (data / AUDIO_FOLDER).rmdir()


def _packed_labels(identity: str, codebooks: dict[str, int]) -> PackedLabels:
    dtype = "<u2" if max(codebooks.values()) <= 2**16 else "<u4"
    return PackedLabels(identity, sorted(codebooks, key=natural_order), CORPUS_HOP_SAMPLES, dtype)


class _EarlierLabels:
    """The labels that the corpus has already: those of its packs, or the text files of the unpacked corpus it was."""

    def __init__(self, destination: Destination, old: Published) -> None:
        self.teachers: dict[str, PackedLabels] = {}
        self.dictionaries: dict[str, bytes] = {}  # by label set
        self._labelled_packs: set[str] = set()
        # For each split: its manifest, its labels, the sorted hashes of its tracks' folders, and their first rows.
        self._text: list[tuple[Manifest, dict[str, Labels], np.ndarray, np.ndarray]] = []
        if generation := old.generation:
            self.teachers, self._labelled_packs = dict(generation.teachers), {pack.file for pack in generation.packs}
            for label in (label for teacher in self.teachers.values() for label in teacher.sets):
                self.dictionaries[label] = read_stored_file(destination.store, generation.files[f"dict.{label}.txt"])
        elif old.stored is not None and destination.folder is not None:
            with destination.holding():
                if read_published(destination.store) != old:
                    raise destination.overtaken()
                self._open_text(destination.folder)

    def _open_text(self, data: Path) -> None:
        layout = Layout(data, data)
        known = identities(data, labels := layout.labels_found("train"))
        foreign = [layout.labels("train", label).name for label in labels if label not in known]
        foreign += [f"train.{label}.npy" for label in Layout(data, data, numpy_labels=True).labels_found("train")]
        if foreign:
            raise UserError(
                f"{data} has labels from another tool ({listed(foreign, 4)}), and a packed corpus holds only those of "
                "its teachers. Move them and their dictionaries to another folder, which task.label_dir can name. "
                "The corpus is as it was."
            )
        symbols = {label: read_dictionary(layout.dictionary(label), layout.labels("train", label)) for label in labels}
        for name in dict.fromkeys(map(teacher_name, labels)):
            own = [label for label in labels if teacher_name(label) == name]
            sizes = {label: len(symbols[label]) - len(SPECIAL_SYMBOLS) for label in own}
            self.teachers[name] = _packed_labels(known[own[0]], sizes)
            for label, size in sizes.items():
                if tuple(symbols[label]) != tuple(code_symbols(size)):
                    raise _edited(layout.dictionary(label))
                self.dictionaries[label] = layout.dictionary(label).read_bytes()
        for split in ("train", "valid") if labels else ():
            manifest, lines = Manifest(layout.manifest(split)), {}
            for label in labels:
                file = layout.labels(split, label)
                lines[label] = text_labels(file, manifest, symbols[label], layout.dictionary(label))
                if (lines[label].counts != -(-manifest.samples // CORPUS_HOP_SAMPLES)).any():
                    raise _edited(file)
            folders = np.fromiter((hash(os.path.dirname(manifest.name(n))) for n in range(len(manifest))), np.int64)
            self._text.append((manifest, lines, *np.unique(folders, return_index=True)))

    def _text_rows(self, track: Track) -> tuple[dict[str, Labels], range] | None:
        names = [name for name, _ in track.segments]
        for manifest, lines, folders, first_rows in self._text:
            for first in first_rows[folders.searchsorted(hash(track.place)) :][:1].tolist():
                rows = range(first, first + len(names))
                if rows.stop <= len(manifest) and list(map(manifest.name, rows)) == names:
                    return lines, rows
        return None

    def has(self, track: Track) -> bool:
        return track.place in self._labelled_packs or self._text_rows(track) is not None

    def text_codes(self, track: Track, teacher: PackedLabels) -> list[np.ndarray]:
        found = self._text_rows(track)
        assert found is not None
        sets, counts = [found[0][label] for label in teacher.sets], (teacher.count(n) for _, n in track.segments)
        return [
            np.stack([each.read(row, 0, count) for each in sets]) - len(SPECIAL_SYMBOLS)
            for row, count in zip(found[1], counts)
        ]


def _edited(path: Path) -> UserError:
    return UserError(f"{path} is not as `mert prepare` wrote it. Run `mert prepare SOURCE DATA` without --pack first.")


@dataclass(frozen=True)
class _PackedClip:
    reader: PackReader
    row: SegmentRow

    @property
    def samples(self) -> int:
        return self.row.samples

    def read(self, start: int, samples: int) -> np.ndarray:
        try:
            self.reader.read_into(audio := np.empty(samples, np.float32), self.row, start)
        except ClipError as error:
            raise UserError(
                f"Segment {self.row.number} of {self.reader.pack.file}: {error}. Remove that pack, and run "
                "`mert prepare SOURCE DATA` again, which cuts its tracks anew."
            ) from None
        return audio


class PackLabelling:
    """Each pack gets one file of labels, so only new packs are labelled."""

    labels: PackedLabels
    _codebooks: dict[str, int]
    _waiting: set[Pack]  # those that had no labels at the beginning

    def __init__(
        self,
        destination: Destination,
        name: str,
        earlier: _EarlierLabels,
        packs: list[Pack],
        training: TrainingClips,
        share: RankInfo,
    ) -> None:
        self._destination, self._store, self._packs, self._share = destination, destination.store, packs, share
        self.name, self.training, self._known = name, training, earlier.teachers.get(name)
        self.counts: CodeCounts = {
            label: [int(line.split()[1]) for line in earlier.dictionaries[label].splitlines()]
            for label in (self._known.sets if self._known else ())
        }

    def is_current(self, identity: str | None) -> bool:
        if self._known is None or identity not in (None, self._known.identity):
            return False
        self.labels = self._known
        return not self._unlabelled()

    def begin(self, identity: str, codebooks: dict[str, int]) -> None:
        self.labels, self._codebooks = _packed_labels(identity, codebooks), codebooks
        self._waiting = self._unlabelled()

    def _unlabelled(self) -> set[Pack]:
        there = self._destination.names_in(self.labels.file(self._packs[0]).rpartition("/")[0])
        return {pack for pack in self._packs if self.labels.file(pack) not in there}

    def write(self, rank: int, encode: Encode) -> None:
        order = [list(self._codebooks).index(label) for label in self.labels.sets]
        # Without locks, going backwards through another rank's share avoids doing the same work.
        for pack in self._packs[rank :: self._share.ranks][:: 1 if rank == self._share.rank else -1]:
            if pack in self._waiting and self._store.stat(self.labels.file(pack)) is None:
                reader = PackReader(self._store, pack, SAMPLE_RATE_HZ)
                clips = [_PackedClip(reader, SegmentRow(n, *row.item())) for n, row in enumerate(reader.rows())]
                codes = {clip.row.number: own[order] for clip, own in encode(clips, len(clips))}
                in_order = (codes.pop(clip.row.number) for clip in clips)
                write_labels(self._store, pack, self.labels, [clip.samples for clip in clips], in_order)

    def end(self) -> None:
        labels, counted = self.labels, self._packs[:_COUNTED_PACKS]
        if labels == self._known and self._waiting.isdisjoint(counted):
            return
        counts = {label: np.zeros(self._codebooks[label], np.int64) for label in labels.sets}
        for pack in counted:
            table = np.load(io.BytesIO(self._store.read(labels.file(pack))))
            rows = PackReader(self._store, pack, SAMPLE_RATE_HZ).rows()[["samples_before", "samples"]].tolist()
            own = [table[labels.first_row(n, before) :][: labels.count(size)] for n, (before, size) in enumerate(rows)]
            for count, codes in zip(counts.values(), np.concatenate(own).T):
                count += np.bincount(codes, minlength=len(count))
        self.counts = {label: count.tolist() for label, count in counts.items()}

    def store_files(self) -> dict[str, str]:
        """Stores the dictionaries and the teacher, and returns their entries for `Generation.files`."""
        dictionaries = {f"dict.{label}.txt": dictionary_text(count).encode() for label, count in self.counts.items()}
        contents: dict[str, bytes | Path] = {**dictionaries, **self._destination.teacher_files(self.name)}
        return {name: store_file(self._store, content) for name, content in contents.items()}
