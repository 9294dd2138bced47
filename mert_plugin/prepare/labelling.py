"""The labels of a corpus. If they are up to date, torch is not imported."""

import hashlib
import io
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ, SPECIAL_SYMBOLS, code_symbols, teacher_name
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import digest, read_json, whole_file, write_json
from mert_plugin.core.parallel import RankInfo
from mert_plugin.data.catalog import Database, Track, from_blob, is_pack, segment_number, to_blob
from mert_plugin.data.catalog_header import read_published
from mert_plugin.data.generations import Generation, Pack, PackedLabels, read_stored_file, store_file
from mert_plugin.data.labels import Labels, line_digest, text_labels
from mert_plugin.data.layout import Layout, dictionary_text, natural_order, read_dictionary, write_dictionary
from mert_plugin.data.packs import PackReader, SegmentRow, write_labels
from mert_plugin.data.provenance import TEACHERS_FOLDER, codes_folder, identities, lines_file, saved_identity
from mert_plugin.data.unpacked import Manifest
from mert_plugin.dsp.clips import ClipError, file_of, read_crop
from mert_plugin.prepare.destination import Destination
from mert_plugin.prepare.pending import PendingCorpus
from mert_plugin.teachers import CORPUS_HOP_SAMPLES, CORPUS_TEACHERS, TeacherModel, is_known

# The clips that a teacher is to label.


class ClipAudio(Protocol):
    """A clip in a file or in a pack."""

    @property
    def samples(self) -> int: ...

    def read(self, start: int, samples: int) -> np.ndarray: ...


class Training(NamedTuple):
    """The training clips, on which a teacher is fitted."""

    count: int  # type: ignore[assignment]
    clip: Callable[[int], ClipAudio]


class Clip(NamedTuple):
    path: str
    samples: int
    key: str  # changes with the file
    where: str  # its line in a manifest, if it comes from one

    def read(self, start: int, samples: int) -> np.ndarray:
        try:
            return read_crop(self.path, start, samples, SAMPLE_RATE_HZ)
        except ClipError as error:
            raise _unusable(self.path, self.where, str(error)) from None

    def codes_file(self, codes: Path) -> Path:
        return codes / self.key[:2] / f"{self.key}.npy"


def _unusable(path: str, where: str, reason: str | None) -> UserError:
    if where:
        return UserError(f"{where}: {path}: {reason}. Fix the file or remove the line.")
    return UserError(f"{path}: {reason}. Remove it, and run the same command again, which cuts its track anew.")


def _clip(root: Path, name: str, samples: int, where: str = "") -> Clip:
    path = os.path.join(root, name)
    try:
        stat = os.stat(file_of(path))
    except OSError as error:
        raise _unusable(path, where, error.strerror) from None
    return Clip(path, samples, digest(name, samples, stat.st_size, stat.st_mtime_ns), where)


def clips_of_rows(root: Path, rows: Iterable[tuple[str, int]]) -> Iterator[Clip]:
    return (_clip(root, name, samples) for name, samples in rows)


def clips_of_manifest(manifest: Manifest) -> Iterator[Clip]:
    lengths = enumerate(map(int, manifest.samples))
    return (_clip(manifest.root, manifest.name(row), samples, manifest.where(row)) for row, samples in lengths)


def _stored_clip(row: tuple[Any, ...]) -> Clip:
    return Clip(from_blob(row[0]), row[1], row[2], from_blob(row[3]))


class ClipTable:
    """The clips of each split, in a scratch database. A clip that several splits list, as shards do, is held once."""

    _COLUMNS = "path, samples, key, line"

    def __init__(self, scratch: Path, splits: Iterable[tuple[str, Iterable[Clip]]]) -> None:
        self._database = database = Database(scratch / "clips.sqlite")
        database.run("CREATE TABLE clips (id INTEGER PRIMARY KEY, path, samples, key UNIQUE, line, is_training)")
        self._ids: dict[str, array[int]] = {}
        for split, clips in splits:
            ids = self._ids[split] = array("q")
            for path, samples, key, where in clips:
                row = to_blob(path), samples, key, to_blob(where), split.startswith("train")
                cursor = database.run("INSERT OR IGNORE INTO clips VALUES (NULL, ?, ?, ?, ?, ?)", *row)
                ids.append(cursor.lastrowid or 0 if cursor.rowcount else self.id_of(key))
        self.count: int = database.value("SELECT count(*) FROM clips")
        training = database.run("SELECT id FROM clips WHERE is_training AND samples ORDER BY id")
        self.training = np.fromiter((number for (number,) in training), np.int64)  # ids

    @property
    def splits(self) -> list[str]:
        return list(self._ids)

    def id_of(self, key: str) -> int:
        """0 if there is no such clip."""
        return self._database.value("SELECT id FROM clips WHERE key = ?", key) or 0

    def ids(self, split: str) -> Iterable[int]:
        return self._ids[split]

    def __getitem__(self, number: int) -> Clip:
        with self._database.lock:
            return _stored_clip(
                self._database.run(f"SELECT {self._COLUMNS} FROM clips WHERE id = ?", number).fetchone()
            )


# One teacher's label files and dictionaries in an unpacked corpus. If they are up to date, torch is not imported.


class Labelling:
    def __init__(self, data: Path, name: str, model: TeacherModel | None, clips: ClipTable, share: RankInfo) -> None:
        """Does the slow part, which changes nothing that a reader sees."""
        self.name, self._data, self._clips = name, data, clips
        self._note = data / TEACHERS_FOLDER / name / "written.json"
        self.counts: dict[str, list[int]] = {}  # how often each code of each label set occurs in training
        if not self._note.parent.is_dir() and (foreign := sorted(data.glob(f"train*.{name}_*"))):
            raise UserError(f"{foreign[0]} is from another tool, and would be overwritten. Move those labels away.")
        # The code of a user's teacher may have changed, and only that teacher can tell.
        if model is None and (name in CORPUS_TEACHERS or not is_known(name)):
            with suppress(UserError, KeyError):
                self.identity: str = saved_identity(data, name) or ""
                self.identity = self.identity if name in CORPUS_TEACHERS else read_json(self._note)["identity"]
                if self._is_written():
                    return
        from mert_plugin.prepare.encoding import encode_to_files

        teacher = encode_to_files(data, name, model, clips, share)
        self.identity, self.counts = teacher.identity, {label: [0] * n for label, n in teacher.codebooks.items()}

    def _state(self, labels: list[str]) -> str:
        layout = Layout(self._data, self._data)
        files = [layout.labels(split, label) for split in self._clips.splits for label in labels]
        files += map(layout.dictionary, labels)
        stats = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
        # The digest of `repr((identity, stats, [(split, keys), ...]))`, without holding the keys of all clips.
        state = hashlib.sha256(f"({self.identity!r}, {sorted(stats)}, [".encode("utf-8", "backslashreplace"))
        for position, split in enumerate(sorted(self._clips.splits)):
            state.update(f"{', ' * bool(position)}({split!r}, [".encode("utf-8", "backslashreplace"))
            for row, number in enumerate(self._clips.ids(split)):
                state.update(f"{', ' * bool(row)}{self._clips[number].key!r}".encode())
            state.update(b"])")
        state.update(b"])")
        return state.hexdigest()[:16]

    def _is_written(self) -> bool:
        note = read_json(self._note) if self._note.is_file() else {"counts": [], "state": None}
        if note["state"] != self._state([label for label, _ in note["counts"]]):
            return False
        self.counts = dict(note["counts"])
        return True

    def stage(self, folder: Path) -> None:
        """Writes its files into `folder`, unless the corpus has them: another rank may have been first."""
        if self._is_written():
            return
        layout, codes = Layout(folder, folder), codes_folder(self._data, self.name, self.identity)
        counts = {label: np.zeros(len(count), np.int64) for label, count in self.counts.items()}
        words = np.array([str(code).encode() for code in range(max(map(len, counts.values())))], object)
        lines = {label: array("q") for label in counts}
        is_uncounted = np.zeros(self._clips.count + 1, bool)
        is_uncounted[self._clips.training] = True
        for split in self._clips.splits:
            with ExitStack() as stack:
                files = [stack.enter_context(open(layout.labels(split, label), "wb")) for label in counts]
                for number in self._clips.ids(split):
                    for file, label, row in zip(files, counts, _read_codes(self._clips[number].codes_file(codes))):
                        file.write((line := b" ".join(words[row])) + b"\n")
                        lines[label].append(line_digest(line))
                        if is_uncounted[number]:
                            counts[label] += np.bincount(row, minlength=len(counts[label]))
                    is_uncounted[number] = False
        self.counts = {label: count.tolist() for label, count in counts.items()}
        for label, count in self.counts.items():
            write_dictionary(layout.dictionary(label), count)
            path = lines_file(self._data, label, self.identity)
            digests = np.union1d(lines[label], np.load(path)) if path.is_file() else np.unique(lines[label])
            with whole_file(path) as out:
                np.save(out, np.array(digests, np.int64))

    def note_as_written(self) -> None:
        state = self._state(list(self.counts))
        write_json(self._note, {"identity": self.identity, "state": state, "counts": list(self.counts.items())})

    def prune(self) -> None:
        for file in self._note.parent.glob("codes-*/??/*.npy"):
            if not self._clips.id_of(file.stem):
                file.unlink()


def _read_codes(file: Path) -> np.ndarray:
    try:
        return np.load(file)
    except (ValueError, EOFError, FileNotFoundError):
        file.unlink(missing_ok=True)
        raise UserError(f"{file} was damaged, and has been removed. Run the same command again.") from None


# The labels that a corpus has already. They move with a track into a new pack, so no label changes.


def packed_labels(identity: str, codebooks: dict[str, int]) -> PackedLabels:
    dtype = "<u2" if max(codebooks.values()) <= 2**16 else "<u4"
    return PackedLabels(identity, sorted(codebooks, key=natural_order), CORPUS_HOP_SAMPLES, dtype)


class StoredLabels:
    def __init__(self, destination: Destination, draft: PendingCorpus) -> None:
        self._storeroom, self._database = draft.storeroom, draft.record.database
        self.teachers: dict[str, PackedLabels] = {}
        self.dictionaries: dict[str, bytes] = {}  # by label set
        self._labelled_packs: set[str] = set()
        self._text: dict[str, tuple[Manifest, dict[str, Labels]]] = {}  # by split
        self._database.run("CREATE TABLE first_rows (place PRIMARY KEY, split, row)")
        if generation := draft.old.generation:
            self.teachers, self._labelled_packs = dict(generation.teachers), {pack.file for pack in generation.packs}
            for label in (label for teacher in self.teachers.values() for label in teacher.sets):
                self.dictionaries[label] = read_stored_file(destination.store, generation.files[f"dict.{label}.txt"])
        elif draft.old.stored is not None and destination.folder is not None:
            with destination.holding():
                if read_published(destination.store) != draft.old:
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
            sizes = {
                label: len(symbols[label]) - len(SPECIAL_SYMBOLS) for label in labels if teacher_name(label) == name
            }
            self.teachers[name] = packed_labels(known[next(iter(sizes))], sizes)
            for label, size in sizes.items():
                if tuple(symbols[label]) != tuple(code_symbols(size)):
                    raise _edited(layout.dictionary(label))
                self.dictionaries[label] = layout.dictionary(label).read_bytes()
        for split in ("train", "valid") if labels else ():
            manifest = Manifest(layout.manifest(split))
            paths = {label: (layout.labels(split, label), layout.dictionary(label)) for label in labels}
            lines = {
                label: text_labels(file, manifest, symbols[label], words) for label, (file, words) in paths.items()
            }
            for each in lines.values():
                if (each.counts != -(-manifest.samples // CORPUS_HOP_SAMPLES)).any():
                    raise _edited(each.path)
            self._text[split] = manifest, lines
            rows = ((manifest.name(row).rpartition("/")[0], split, row) for row in range(len(manifest)))
            self._database.connection.executemany("INSERT OR IGNORE INTO first_rows VALUES (?, ?, ?)", rows)

    def _first_row(self, track: Track) -> tuple[str, int] | None:
        with self._database.lock:
            found = self._database.run("SELECT split, row FROM first_rows WHERE place = ?", track.place).fetchone()
        if found is None:
            return None
        manifest, rows = self._text[found[0]][0], range(found[1], found[1] + len(track.segments))
        is_same = rows.stop <= len(manifest) and list(map(manifest.name, rows)) == [name for name, _ in track.segments]
        return found if is_same else None

    def has(self, track: Track) -> bool:
        return track.place in self._labelled_packs if is_pack(track.place) else self._first_row(track) is not None

    def codes(self, track: Track, teacher: PackedLabels) -> list[np.ndarray]:
        """The codes [sets, labels] of each segment of a track that `has` them."""
        counts = [-(-samples // teacher.hop_samples) for _, samples in track.segments]
        if (found := self._first_row(track)) is None:
            reader = self._storeroom.reader(track.place)
            rows = (reader.row(segment_number(name)) for name, _ in track.segments)
            return [reader.read_codes(teacher, row, 0, count) for row, count in zip(rows, counts)]
        lines = [self._text[found[0]][1][label] for label in teacher.sets]
        return [
            np.stack([each.read(row, 0, count) for each in lines]) - len(SPECIAL_SYMBOLS)
            for row, count in enumerate(counts, start=found[1])
        ]


def _edited(path: Path) -> UserError:
    return UserError(f"{path} is not as `mert prepare` wrote it. Run `mert prepare SOURCE DATA` without --pack first.")


# The teachers of a packed corpus. Each has one file of labels for each pack, so only new packs are labelled.

_COUNTED_PACKS = 4  # a dictionary's counts only show how the codes are used, so a sample is enough
_TEACHER_FILE = re.compile(rf"{TEACHERS_FOLDER}/\w+/\w[\w.-]*")
_NOT_OF_THE_TEACHER = "written.json"


@dataclass(frozen=True)
class PackedClip:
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


def training_clips(destination: Destination, packs: list[Pack], index: np.ndarray) -> Training:
    """From the `TRACK` rows of the training split."""
    ends = np.cumsum(index["count"], dtype=np.int64)

    def clip(row: int) -> PackedClip:
        track = index[position := int(np.searchsorted(ends, row, "right"))]
        reader = PackReader(destination.store, packs[track["pack"]], SAMPLE_RATE_HZ)
        number = int(track["first"]) + row - int(ends[position]) + int(track["count"])
        return PackedClip(reader, reader.row(number))

    return Training(int(ends[-1]), clip)


def fetch_teachers(destination: Destination, generation: Generation | None, requested: set[str]) -> None:
    """A teacher works in a local folder. One whose folder was removed is fitted anew only if it is `requested`."""
    store, home = destination.store, destination.teachers_home
    files: dict[str, Any] = {}
    for name, stored in generation.files.items() if generation else ():
        if _TEACHER_FILE.fullmatch(name) and name.split("/")[1] not in requested:
            files[name] = lambda stored=stored: read_stored_file(store, stored)
    for entry in store.list(TEACHERS_FOLDER) if destination.folder is None else ():
        if _TEACHER_FILE.fullmatch(entry.name):
            files[entry.name] = lambda name=entry.name: store.read(name)
    for name, read in files.items():
        if not (home / name).exists():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(home / name) as file:
                file.write(read())


class PackLabelling:
    def __init__(self, destination: Destination, name: str, stored: StoredLabels, packs: list[Pack]) -> None:
        self._destination, self._store, self._name, self._packs = destination, destination.store, name, packs
        self._stored, self._folder = stored, destination.teachers_home / TEACHERS_FOLDER / name
        self.counts: dict[str, list[int]] = {}  # how often each code of each label set occurs

    def label(self, model: TeacherModel | None, training: Training, share: RankInfo) -> PackedLabels:
        """Imports torch only if there is something to label, or if the teacher may have changed."""
        name, known = self._name, self._stored.teachers.get(self._name)
        if known:
            lines = {label: self._stored.dictionaries[label].splitlines() for label in known.sets}
            self.counts = {label: [int(line.split()[1]) for line in own] for label, own in lines.items()}
            # The code of a user's teacher may have changed, and only that teacher can tell.
            is_builtin = name in CORPUS_TEACHERS and saved_identity(self._folder.parent.parent, name) == known.identity
            if model is None and (is_builtin or not is_known(name)) and not self._unlabelled(known):
                return known
        from mert_plugin.prepare.encoding import encoded, load_teacher

        teacher = load_teacher(self._destination.teachers_home, name, model, training, share)
        if not self._share_fit():
            teacher = load_teacher(self._destination.teachers_home, name, model, training, share)
        labels = packed_labels(teacher.identity, teacher.codebooks)
        order, waiting = [list(teacher.codebooks).index(label) for label in labels.sets], self._unlabelled(labels)
        for rank in share.turns():  # our own share first; then we wait for the others', or do those of absent ranks
            with self._destination.lock(f"{name}-{rank}"):
                # Without locks, going backwards through another rank's share avoids doing the same work.
                for pack in self._packs[rank :: share.ranks][:: 1 if rank == share.rank else -1]:
                    if pack in waiting and self._store.stat(labels.file(pack)) is None:
                        reader = PackReader(self._store, pack, SAMPLE_RATE_HZ)
                        clips = [PackedClip(reader, SegmentRow(n, *row.item())) for n, row in enumerate(reader.rows())]
                        codes = {
                            clip.row.number: own[order] for clip, own in encoded(teacher, clips, len(clips), share)
                        }
                        in_order = (codes.pop(clip.row.number) for clip in clips)
                        write_labels(self._store, pack, labels, [clip.samples for clip in clips], in_order)
        if labels != known or waiting.intersection(self._packs[:_COUNTED_PACKS]):
            self._count(labels, teacher.codebooks)
        return labels

    def _unlabelled(self, labels: PackedLabels) -> set[Pack]:
        there = {entry.name for entry in self._store.list(labels.file(self._packs[0]).rpartition("/")[0])}
        return {pack for pack in self._packs if labels.file(pack) not in there}

    def _own_files(self) -> Iterator[tuple[str, Path]]:
        paths = (path for path in sorted(self._folder.glob("[!.]*")) if path.name != _NOT_OF_THE_TEACHER)
        return ((f"{TEACHERS_FOLDER}/{self._name}/{path.name}", path) for path in paths if path.is_file())

    def _share_fit(self) -> bool:
        """At a URL, several ranks may each have fitted the teacher. Returns whether ours was stored first."""
        is_ours = True
        for name, path in self._own_files() if self._destination.folder is None else ():
            if path.suffix == ".json":  # says where a model lies, and may change
                self._store.write(name, path)
            elif not self._store.create(name, path.read_bytes()):
                path.write_bytes(self._store.read(name))
                is_ours = False
        return is_ours

    def _count(self, labels: PackedLabels, codebooks: dict[str, int]) -> None:
        counts = {label: np.zeros(codebooks[label], np.int64) for label in labels.sets}
        for pack in self._packs[:_COUNTED_PACKS]:
            table = np.load(io.BytesIO(self._store.read(labels.file(pack))))
            rows = PackReader(self._store, pack, SAMPLE_RATE_HZ).rows()[["samples_before", "samples"]].tolist()
            own = [table[labels.first_row(n, before) :][: labels.count(size)] for n, (before, size) in enumerate(rows)]
            for count, codes in zip(counts.values(), np.concatenate(own).T):
                count += np.bincount(codes, minlength=len(count))
        self.counts = {label: count.tolist() for label, count in counts.items()}

    def files(self) -> dict[str, str]:
        """Stores the dictionaries and the teacher, and returns their entries for `Generation.files`."""
        texts = {label: dictionary_text(count).encode() for label, count in self.counts.items()}
        contents: dict[str, bytes | Path] = {
            **{f"dict.{label}.txt": text for label, text in texts.items()},
            **dict(self._own_files()),
        }
        return {name: store_file(self._store, content) for name, content in contents.items()}
