"""Writing a corpus whose segments are files of their own, with manifests, text labels and dictionaries."""

import functools
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import time
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mert_plugin.config.run import shard_names
from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import digest, read_json, unused_name, whole_file, write_json, writing_to
from mert_plugin.core.parallel import RankInfo
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import Header, Published
from mert_plugin.data.generations import RECORD
from mert_plugin.data.labels import line_digest
from mert_plugin.data.layout import Layout, write_dictionary
from mert_plugin.data.provenance import LABELS_RECORD, TEACHERS_FOLDER, codes_folder, lines_file
from mert_plugin.data.tracks import Track, place_of, segment_name, segment_number
from mert_plugin.data.unpacked import Manifest
from mert_plugin.dsp.clips import ClipError, file_of, read_crop
from mert_plugin.prepare.destination import WRITTEN_NOTE, Destination, Transaction, written_identities
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.storage import CodeCounts, Encode, Storage, TrainingClips, lost_audio

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 10  # the most work that a kill can cost
_MOST_OPEN_FILES = 256


def track_folder(source: str) -> str:
    """A name that is safe in a manifest, and differs for `a.mp3`, `a.flac` and `A.mp3` on any file system."""
    digest = hashlib.sha256(source.encode("utf-8", "surrogateescape")).hexdigest()
    plain = unicodedata.normalize("NFKD", Path(source).stem).encode("ascii", "ignore").decode()
    return f"{digest[:2]}/{re.sub(r'[^A-Za-z0-9]+', '_', plain).strip('_')[:48] or 'track'}-{digest[2:14]}"


class FolderStorage(Storage):
    """Each track has a folder, which appears whole and never changes afterwards."""

    def __init__(self, destination: Destination, old: Published, catalog: Catalog, share: RankInfo) -> None:
        super().__init__(destination, old, catalog, share)
        self._data = Path(str(destination.location))
        self._audio, self._last_flush = self._data / AUDIO_FOLDER, time.monotonic()
        self._shards: list[str] = []
        self._labellings: list[TextLabelling] = []

    def existing(self, segments: list[Any]) -> list[Any]:
        try:
            names = set(os.listdir(f"{self._audio}/{place_of(segments)}") if segments else ())
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [segment for segment in segments if segment[0].rpartition("/")[2] in names]

    def contents(self, track: Track) -> Iterator[bytes]:
        for name, _ in track.segments:
            try:
                yield (self._audio / name).read_bytes()
            except FileNotFoundError:
                raise lost_audio(f"{self._audio / name} is missing") from None

    def put(self, track: Track, folder: Path) -> Track:
        label = {"source": track.source, "content": track.content, "segments": track.segments}
        write_json(folder / "track.json", label)
        first = track_folder(track.source)
        for place in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
            segments = [[segment_name(place, segment_number(name), track.codec), n] for name, n in track.segments]
            placed, target = replace(track, segments=segments), self._audio / place
            if target.exists():
                with suppress(UserError):  # a run that was killed may have stored these very segments
                    if read_json(target / "track.json") == label and self.is_whole(placed):
                        shutil.rmtree(folder)
                        break
            elif not self._catalog.has_place(place):
                target.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(target)
                break
        return placed

    def should_flush(self) -> bool:
        return time.monotonic() - self._last_flush > _FLUSH_SECONDS

    def flush(self) -> None:
        self._last_flush = time.monotonic()

    def accept(self, receipt: Any) -> bool:
        return receipt is None  # any other is from a run with --pack

    def arrange(self, settings: Header, prune: bool) -> Iterable[str]:
        self._shards = shard_names("train", settings.shards) if settings.shards else []
        return ()  # the folders of the teachers tell

    @functools.cached_property
    def _clips(self) -> "ClipList":
        def clips(split: str, first: int = 0, step: int = 1) -> Iterator[Clip]:
            rows = itertools.islice(self._catalog.manifest_rows(split), first, None, step)
            return (Clip.of(self._audio, name, samples) for name, samples in rows)

        shards = {name: clips("train", number, len(self._shards)) for number, name in enumerate(self._shards)}
        return ClipList(self._destination.new_scratch(), {"train": clips("train"), "valid": clips("valid"), **shards})

    def labelling(self, teacher: str) -> "TextLabelling":
        self._labellings.append(TextLabelling(self._data, teacher, self._clips, self._share.ranks))
        return self._labellings[-1]

    def publish(self, header: Header, report: Path | None, prune: bool) -> bool:
        if not all(map(self.is_whole, self._catalog.in_found_places())):  # another run has pruned them
            raise self._destination.overtaken()
        transaction = Transaction(self._data)
        write_json(transaction.staged / RECORD, header.as_json())
        is_new = transaction.differs(RECORD)
        if report:
            shutil.copyfile(report, transaction.staged / report.name)
        self._write_manifests(transaction.staged)
        self._retire_labels(transaction)
        commit_labels(self._data, transaction, self._labellings)
        return is_new

    def _write_manifests(self, folder: Path) -> None:
        for split in ("train", "valid"):
            with open(folder / f"{split}.tsv", "w", encoding="ascii") as file:
                file.write(f"{AUDIO_FOLDER}\n")
                file.writelines(f"{name}\t{samples}\n" for name, samples in self._catalog.manifest_rows(split))
        count = len(self._shards)
        for first in range(0, count, _MOST_OPEN_FILES):
            with ExitStack() as stack, open(folder / "train.tsv", "rb") as train:
                numbers, root = range(first, min(first + _MOST_OPEN_FILES, count)), next(train)
                files = {n: stack.enter_context(open(folder / f"{self._shards[n]}.tsv", "wb")) for n in numbers}
                for shard in files.values():
                    shard.write(root)
                for row, line in enumerate(train):
                    if row % count in files:
                        files[row % count].write(line)

    def _retire_labels(self, transaction: Transaction) -> None:
        """Removes the files of shards that are gone, and sets aside other tools' labels for manifests that change."""
        data, splits = self._data, ["train", "valid", *self._shards]
        layout, own = Layout(data, data), [label for each in self._labellings for label in each.counts]
        gone = [name for name in shards_found(layout) if name not in splits]
        transaction.removed |= {f"{split}.tsv" for split in gone}
        foreign = []
        for split in [*gone, *(split for split in splits if transaction.differs(f"{split}.tsv"))]:
            for form in (layout, Layout(data, data, numpy_labels=True)):
                for label in form.labels_found(split):
                    if label not in own or form.numpy_labels:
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

    def clean_up(self, prune: bool) -> None:
        if not prune:
            for place in self._catalog.found.unused_places():  # two ranks had the same samples
                shutil.rmtree(self._audio / place, ignore_errors=True)
        elif self._destination.may_delete_audio():
            self.remove_unused_folders()
            for labelling in self._labellings:
                labelling.remove_unused_codes()

    def remove_unused_folders(self) -> None:
        for group in self._audio.glob("??"):
            for folder in list(group.iterdir()):
                if not self._catalog.has_place(f"{group.name}/{folder.name}"):
                    shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                group.rmdir()


def shards_found(layout: Layout) -> list[str]:
    return [name for count in layout.shard_counts_found("train") for name in shard_names("train", count)]


class Clip(NamedTuple):
    path: str
    samples: int
    key: str  # 16 hexadecimal digits, which change with the file
    where: str  # its line in a manifest, if it comes from one

    @classmethod
    def of(cls, root: Path, name: str, samples: int, where: str = "") -> "Clip":
        path = os.path.join(root, name)
        try:
            stat = os.stat(file_of(path))
        except OSError as error:
            raise _unusable(path, where, error.strerror) from None
        return cls(path, samples, digest(name, samples, stat.st_size, stat.st_mtime_ns), where)

    def read(self, start: int, samples: int) -> np.ndarray:
        try:
            return read_crop(self.path, start, samples, SAMPLE_RATE_HZ)
        except ClipError as error:
            raise _unusable(self.path, self.where, str(error)) from None


def _unusable(path: str, where: str, reason: str | None) -> UserError:
    if where:
        return UserError(f"{where}: {path}: {reason}. Fix the file or remove the line.")
    return UserError(f"{path}: {reason}. Remove it, and run the same command again, which cuts its track anew.")


class ClipList:
    """The clips of all splits, one row after the other. Their paths lie in a scratch file, to save memory."""

    def __init__(self, scratch: Path, splits: dict[str, Iterable[Clip]]) -> None:
        self.rows: dict[str, range] = {}  # by split
        self._file, self._offsets, self._keys, is_training = scratch / "clips", array("q"), array("Q"), bytearray()
        with writing_to(self._file), open(self._file, "wb") as file:
            for split, clips in splits.items():
                first = len(self._keys)
                for clip in clips:
                    self._offsets.append(file.tell())
                    self._keys.append(int(clip.key, 16))
                    is_training.append(split.startswith("train") and clip.samples > 0)
                    file.write(f"{json.dumps(clip)}\n".encode())
                self.rows[split] = range(first, len(self._keys))
        # Several splits may list a clip, as shards do. These have only the first row of each.
        self._sorted_keys, first_rows = np.unique(self._keys, return_index=True)
        self.distinct = np.sort(first_rows)
        self.training = self.distinct[np.frombuffer(is_training, bool)[self.distinct]]

    @classmethod
    def of_manifests(cls, scratch: Path, layout: Layout) -> "ClipList":
        def clips(split: str) -> Iterator[Clip]:
            manifest = Manifest(layout.manifest(split))
            for row, samples in enumerate(map(int, manifest.samples)):
                yield Clip.of(manifest.root, manifest.name(row), samples, manifest.where(row))

        return cls(scratch, {split: clips(split) for split in layout.splits_found()})

    def __getitem__(self, row: int) -> Clip:
        with open(self._file, "rb") as file:
            file.seek(self._offsets[row])
            return Clip(*json.loads(file.readline()))

    def key(self, row: int) -> str:
        return f"{self._keys[row]:016x}"

    def has_key(self, key: str) -> bool:
        if not re.fullmatch("[0-9a-f]{16}", key):
            return False
        position = self._sorted_keys.searchsorted(number := np.uint64(int(key, 16)))
        return number in self._sorted_keys[position : position + 1]


class TextLabelling:
    """Each clip gets a file of codes. Those are kept, so a killed run continues and new audio adds to them."""

    def __init__(self, data: Path, name: str, clips: ClipList, ranks: int) -> None:
        self.name, self._data, self._clips, self._ranks = name, data, clips, ranks
        self.training = TrainingClips(len(clips.training), lambda row: clips[clips.training[row]])
        self.identity, self.counts = "", CodeCounts()
        self._note = data / TEACHERS_FOLDER / name / WRITTEN_NOTE
        if not self._note.parent.is_dir() and (foreign := sorted(data.glob(f"train*.{name}_*"))):
            raise UserError(f"{foreign[0]} is from another tool, and would be overwritten. Move those labels away.")

    def is_current(self, identity: str | None) -> bool:
        if not self._note.is_file():
            return False
        note = read_json(self._note)
        self.identity = note.get("identity", "") if identity is None else identity
        if note["state"] != self._state([label for label, _ in note["counts"]]):
            return False
        self.counts = dict(note["counts"])
        return True

    def begin(self, identity: str, codebooks: dict[str, int]) -> None:
        self.identity, self.counts = identity, {label: [0] * size for label, size in codebooks.items()}

    def write(self, rank: int, encode: Encode) -> None:
        clips, codes = self._clips, codes_folder(self._data, self.name, self.identity)
        own = clips.distinct[rank :: self._ranks]
        wanted = array("q", (row for row in own if not _codes_file(codes, clips.key(row)).is_file()))
        for clip, result in encode(map(clips.__getitem__, wanted), len(wanted)):
            (path := _codes_file(codes, clip.key)).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path, sync=False) as file:
                np.save(file, result)

    def end(self) -> None:
        """`stage` counts the codes, as it reads them all."""

    def stage(self, folder: Path) -> None:
        """Writes the labels and dictionaries into `folder`, unless the corpus has them: another rank may be first."""
        if self.is_current(self.identity):
            return
        clips, layout, codes = self._clips, Layout(folder, folder), codes_folder(self._data, self.name, self.identity)
        counts = {label: np.zeros(len(count), np.int64) for label, count in self.counts.items()}
        words = np.array([str(code).encode() for code in range(max(map(len, counts.values())))], object)
        lines = {label: array("q") for label in counts}
        is_counted = np.zeros(sum(map(len, clips.rows.values())), bool)
        is_counted[clips.training] = True
        for split, rows in clips.rows.items():
            with ExitStack() as stack:
                files = [stack.enter_context(open(layout.labels(split, label), "wb")) for label in counts]
                for row in rows:
                    for file, label, own in zip(files, counts, _read_codes(_codes_file(codes, clips.key(row)))):
                        file.write((line := b" ".join(words[own])) + b"\n")
                        lines[label].append(line_digest(line))
                        if is_counted[row]:
                            counts[label] += np.bincount(own, minlength=len(counts[label]))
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

    def _state(self, labels: list[str]) -> str:
        clips, layout = self._clips, Layout(self._data, self._data)
        files = [layout.labels(split, label) for split in clips.rows for label in labels]
        files += map(layout.dictionary, labels)
        stats = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
        # The digest of `repr((identity, stats, [(split, keys), ...]))`, without holding all of that text.
        state = hashlib.sha256(f"({self.identity!r}, {sorted(stats)}, [".encode("utf-8", "backslashreplace"))
        for position, (split, rows) in enumerate(sorted(clips.rows.items())):
            state.update(f"{', ' * bool(position)}({split!r}, [".encode("utf-8", "backslashreplace"))
            for row in rows:
                state.update(f"{', ' * (row > rows.start)}{clips.key(row)!r}".encode())
            state.update(b"])")
        state.update(b"])")
        return state.hexdigest()[:16]

    def remove_unused_codes(self) -> None:
        for file in self._note.parent.glob("codes-*/??/*.npy"):
            if not self._clips.has_key(file.stem):
                file.unlink()


def _codes_file(codes: Path, key: str) -> Path:
    return codes / key[:2] / f"{key}.npy"


def _read_codes(file: Path) -> np.ndarray:
    try:
        return np.load(file)
    except (ValueError, EOFError, FileNotFoundError):
        file.unlink(missing_ok=True)
        raise UserError(f"{file} was damaged, and has been removed. Run the same command again.") from None


def commit_labels(data: Path, transaction: Transaction, labellings: Sequence[TextLabelling]) -> None:
    """Adds the labels to the transaction, and commits it."""
    for labelling in labellings:
        labelling.stage(transaction.staged)
    if identities := {label: each.identity for each in labellings for label in each.counts}:
        write_json(transaction.staged / LABELS_RECORD, {"teachers": written_identities(data) | identities})
    transaction.commit()
    for labelling in labellings:
        labelling.note_as_written()
