"""The format of a pack, and writing and reading one.

A pack is an uncompressed zip file of segments, which fairseq addresses as `archive.zip:offset:length`. Where the bytes
of a segment lie is in the pack's own table: one `SEGMENT` row for each segment, followed by the seek points of all.
A split's index has only one `TRACK` row for each track, so it stays small and is cheap to write again.
"""

import io
import os
import struct
import uuid
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mert_plugin.core.files import PARTIAL_SUFFIX
from mert_plugin.core.stores import StorageError, Store
from mert_plugin.core.urls import Location
from mert_plugin.data.generations import INDEXES, PACKS, Pack, PackedLabels, PackedSplit, read_stored_file, store_file
from mert_plugin.dsp.clips import ClipError, decode_into

PACK_BYTES = 1 << 30
TABLE_MEMBER, MANIFEST_MEMBER = "segments.bin", "manifest.tsv"
LABELS_HEADER_BYTES = 128  # of an .npy file with two dimensions
SEEK_POINT = np.dtype("<u2")  # the bytes from the point before it

TRACK = np.dtype(
    [
        ("pack", "<u4"),  # position in `Generation.packs`
        ("first", "<u4"),  # the number of its first segment in that pack
        ("count", "<u4"),  # of segments
        ("samples", "<u4"),  # in each segment but the last
        ("last_samples", "<u4"),
        ("content", "<u8"),  # digest of its samples, or 0 if unknown
    ]
)
SEGMENT = np.dtype(
    [
        ("offset", "<u8"),  # of its file in the pack
        ("samples_before", "<u8"),  # in the pack's earlier segments, which tells where its labels start
        ("length", "<u4"),
        ("samples", "<u4"),
        ("audio_start", "<u4"),  # of the first PCM sample or FLAC frame, within its file
        ("first_point", "<u4"),
        ("points", "<u4"),  # after the one at `audio_start`
        ("block_samples", "<u2"),  # in a FLAC frame; 0 where a crop needs the whole file
        ("is_pcm", "<u2"),
    ]
)


def write_index(store: Store, tracks: np.ndarray) -> PackedSplit:
    """Store the index of a split. `tracks` has the dtype `TRACK`, in the order of the split's rows."""
    if tracks.dtype != TRACK or not tracks["count"].all():
        raise ValueError("An index needs TRACK rows, each with at least one segment.")
    np.save(content := io.BytesIO(), tracks)
    counts = tracks["count"].astype(np.int64)
    samples = int(((counts - 1) * tracks["samples"] + tracks["last_samples"]).sum())
    return PackedSplit(store_file(store, content.getvalue(), INDEXES, ".npy"), len(tracks), int(counts.sum()), samples)


def read_index(store: Store, split: PackedSplit) -> np.ndarray:
    return np.asarray(np.load(io.BytesIO(read_stored_file(store, split.index))))


class PackedSegment(NamedTuple):
    name: str  # of its member in the archive
    content: bytes  # a whole mono 16-bit FLAC or WAV file
    samples: int


class Placed(NamedTuple):
    """Where a track lies in its pack. These are the fields of a `TRACK` row between `pack` and `content`."""

    first: int
    count: int  # type: ignore[assignment]
    samples: int
    last_samples: int


class PackWriter:
    """Builds one pack in a local scratch file, from one thread. Nothing is in the store until `finish`."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self.id, self._store = uuid.uuid4().hex, store
        scratch.mkdir(parents=True, exist_ok=True)
        self._path = scratch / f".{self.id}{PARTIAL_SUFFIX}"
        self._file = open(self._path, "wb")  # noqa: SIM115
        self._zip = zipfile.ZipFile(self._file, "w")
        self._rows: list[tuple[int, ...]] = []
        self._points, self._samples = bytearray(), 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def size(self) -> int:
        """The bytes written so far. Start another pack once this reaches `PACK_BYTES`."""
        return self._file.tell()

    def add_track(self, segments: Iterable[PackedSegment]) -> Placed:
        """All segments of a track but the last must be equally long."""
        first, lengths = len(self._rows), [self._add_segment(segment) for segment in segments]
        if not lengths or len(set(lengths[:-1])) > 1:
            raise ValueError(f"A packed track needs segments of one length, apart from the last, not {lengths}.")
        return Placed(first, len(lengths), lengths[0], lengths[-1])

    def _add_segment(self, segment: PackedSegment) -> int:
        content, samples = segment.content, segment.samples
        points: list[int] = []
        block, is_pcm = 0, False
        try:
            if content[:4] == b"fLaC":
                block, points = _seek_points(content, samples)
            elif (start := len(content) - 2 * samples) >= 8:  # the samples end a WAV file, after `data` and their size
                is_pcm = content[start - 8 : start] == b"data" + struct.pack("<I", 2 * samples)
                points = [start] * is_pcm
        except (struct.error, IndexError):  # a damaged file is stored as it is, and fails when it is read
            block, points = 0, []
        offset, first_point = self._add_member(segment.name, content), len(self._points) // SEEK_POINT.itemsize
        gaps, start = np.diff(points).astype(SEEK_POINT), points[0] if points else 0
        self._rows.append((offset, self._samples, len(content), samples, start, first_point, len(gaps), block, is_pcm))
        self._points += gaps.tobytes()
        self._samples += samples
        return samples

    def _add_member(self, name: str, content: bytes) -> int:
        """Returns the offset of the content in the archive."""
        member = zipfile.ZipInfo(name)
        member.external_attr = 0o644 << 16
        self._zip.writestr(member, content)
        return self._file.tell() - len(content)

    def finish(self) -> Pack:
        """Put the pack into the store. It also holds a manifest of its own segments, for fairseq's other tools."""
        table = np.array(self._rows, SEGMENT)
        lines = (f"{self.id}.zip:{row['offset']}:{row['length']}\t{row['samples']}\n" for row in table)
        try:
            self._add_member(MANIFEST_MEMBER, "".join([f"{PACKS}\n", *lines]).encode())
            content = table.tobytes() + self._points
            start = self._add_member(TABLE_MEMBER, content)
            self._zip.close()
            self._file.flush()
            pack, folder = Pack(self.id, self.size, len(table), start, len(content)), self._store.location
            if isinstance(folder, Path) and self._path.is_relative_to(folder):  # saves copying a gigabyte
                os.fsync(self._file.fileno())
                (folder / PACKS).mkdir(exist_ok=True)
                os.replace(self._path, folder / pack.file)
            else:
                self._store.write(pack.file, self._path)
            return pack
        finally:
            self.discard()

    def discard(self) -> None:
        """Remove the scratch file. After `finish` this does nothing."""
        self._path.unlink(missing_ok=True)
        try:
            self._zip.close()
        finally:
            self._file.close()


def write_labels(
    store: Store, pack: Pack, teacher: PackedLabels, samples: Sequence[int], codes: Iterable[np.ndarray]
) -> None:
    """Store a teacher's labels for a pack, as one array [frames, sets].

    `samples` has the length of every segment of the pack, in order, and `codes` has its codes [sets, labels].
    """
    if len(samples) != pack.segments:
        raise ValueError(f"{pack.file} has {pack.segments} segments, not {len(samples)}.")
    table = np.zeros((teacher.first_row(len(samples), sum(map(int, samples))), len(teacher.sets)), teacher.dtype)
    before = 0
    for number, (length, each) in enumerate(zip(map(int, samples), codes, strict=True)):
        if each.shape != (len(teacher.sets), teacher.count(length)):
            raise ValueError(f"A segment of {length} samples cannot have codes of the shape {each.shape}.")
        first = teacher.first_row(number, before)
        table[first : first + each.shape[1]] = each.T
        before += length
    np.save(content := io.BytesIO(), table)
    store.write(teacher.file(pack), content.getvalue())


class RangeReader(Protocol):
    """A store, or a cache in front of one."""

    @property
    def location(self) -> Location: ...

    def read(self, name: str, start: int, length: int, /) -> bytes: ...


class SegmentRow(NamedTuple):
    """A segment's number in its pack, and its `SEGMENT` row."""

    number: int
    offset: int
    samples_before: int
    length: int
    samples: int
    audio_start: int
    first_point: int
    points: int
    block_samples: int
    is_pcm: int


class PackReader:
    """Reads a crop of a segment, or its labels, with one ranged read each.

    A pack that is missing or cut short raises `StorageError`. Only audio that cannot be decoded is a `ClipError`.
    """

    def __init__(self, source: RangeReader, pack: Pack, rate_hz: int, tables: RangeReader | None = None) -> None:
        """`tables` serves the segment table, where that is cached apart from the audio."""
        self.pack, self._source, self._tables, self._rate_hz = pack, source, tables or source, rate_hz

    def _read(self, source: RangeReader, name: str, start: int, length: int) -> bytes:
        try:
            return source.read(name, start, length)
        except (OSError, EOFError) as error:
            reason = "it is cut short" if isinstance(error, EOFError) else error.strerror or "it is missing"
            raise StorageError(
                f"Cannot read {source.location / name}: {reason}. Restore it; or, if `mert prepare --prune` has "
                "removed it, run the same command again."
            ) from None

    def _table(self, start: int, length: int) -> bytes:
        return self._read(self._tables, self.pack.file, self.pack.table_start + start, length)

    def rows(self) -> np.ndarray:
        """The `SEGMENT` rows of all segments."""
        return np.frombuffer(self._table(0, self.pack.segments * SEGMENT.itemsize), SEGMENT)

    def row(self, number: int) -> SegmentRow:
        content = self._table(number * SEGMENT.itemsize, SEGMENT.itemsize)
        return SegmentRow(number, *np.frombuffer(content, SEGMENT)[0].item())

    def content(self, row: SegmentRow) -> bytes:
        """The whole FLAC or WAV file of a segment."""
        return self._read(self._source, self.pack.file, row.offset, row.length)

    def read_into(self, out: np.ndarray, row: SegmentRow, start: int) -> None:
        """Fill `out`, which is int16 or float32, with the samples from `start` on."""
        if start + len(out) > row.samples:
            raise ClipError(f"it has {row.samples} samples, fewer than the index says")
        if row.is_pcm:
            content = self._read(self._source, self.pack.file, row.offset + row.audio_start + 2 * start, 2 * len(out))
            out[:] = np.frombuffer(content, "<i2")
            if out.dtype != np.int16:
                out *= 2.0**-15
        elif row.block_samples:
            self._read_frames(out, row, start)
        else:
            decode_into(out, io.BytesIO(self.content(row)), start, self._rate_hz)

    def _read_frames(self, out: np.ndarray, row: SegmentRow, start: int) -> None:
        where = self.pack.segments * SEGMENT.itemsize + row.first_point * SEEK_POINT.itemsize
        gaps = np.frombuffer(self._table(where, row.points * SEEK_POINT.itemsize), SEEK_POINT).tolist()
        step = _point_samples(row.block_samples)
        first, last = min(start // step, row.points), -(-(start + len(out)) // step)
        begin = row.audio_start + sum(gaps[:first])
        end = row.length if last > row.points else begin + sum(gaps[first:last])
        frames = self._read(self._source, self.pack.file, row.offset + begin, end - begin)
        stream = io.BytesIO(_stream_header(row.block_samples, self._rate_hz, row.samples) + frames)
        decode_into(out, stream, start - first * step, self._rate_hz, can_seek=False)

    def read_codes(self, teacher: PackedLabels, row: SegmentRow, first: int, count: int) -> np.ndarray:
        """The codes [sets, count] from label `first` of a segment on."""
        width = len(teacher.sets) * np.dtype(teacher.dtype).itemsize
        start = LABELS_HEADER_BYTES + (teacher.first_row(row.number, row.samples_before) + first) * width
        content = self._read(self._source, teacher.file(self.pack), start, count * width)
        return np.frombuffer(content, teacher.dtype).reshape(count, len(teacher.sets)).T


# Just enough of FLAC's framing (RFC 9639) to decode the middle of a mono 16-bit file without fetching the rest.

_MOST_POINT_SAMPLES = 8192  # a third of a second at 24 kHz: on average, what is fetched beyond a crop
_SAMPLE_RATE_BYTES = {12: 1, 13: 2, 14: 2}  # that follow the frame number, by the header's sample rate code


def _point_samples(block_samples: int) -> int:
    """The distance between seek points: a whole number of frames."""
    return _MOST_POINT_SAMPLES // block_samples * block_samples


def _seek_points(content: bytes, samples: int) -> tuple[int, list[int]]:
    """The samples in a frame, and the byte offset of the frame at each multiple of `_point_samples`.

    The last point may be missing. A file whose frames vary in length, or are very long, gives (0, []).
    """
    shortest, block = struct.unpack_from(">HH", content, 8)
    position, is_last = 4, False
    while not is_last:
        (word,) = struct.unpack_from(">I", content, position)
        position, is_last = position + 4 + (word & 0xFFFFFF), bool(word >> 31)
    start = content[position : position + 4]
    if shortest != block or not 192 <= block <= _MOST_POINT_SAMPLES or start[:2] != b"\xff\xf8":
        return 0, []
    extra = {6: 1, 7: 2}.get(start[2] >> 4, 0) + _SAMPLE_RATE_BYTES.get(start[2] & 15, 0)
    end, points = content[position + 5 : position + 5 + extra], [position]
    # Full frames have the same header but for their number, which is coded like a character in UTF-8.
    for number in range(0, min(samples // block, 0x110000), _point_samples(block) // block)[1:]:
        header = start + chr(number).encode("utf-8", "surrogatepass") + end
        found = content.find(header + bytes([_crc8(header)]), points[-1] + 1, points[-1] + 2**16 - 1)
        if found < 0:
            break
        points.append(found)
    return block, points


def _stream_header(block_samples: int, rate_hz: int, samples: int) -> bytes:
    """What a decoder needs before any run of a file's frames. `samples` is the length of the whole file."""
    shape = rate_hz << 44 | 15 << 36 | samples  # one channel of 16 bits
    return b"fLaC\x80\x00\x00\x22" + struct.pack(">HH6xQ16x", block_samples, block_samples, shape)


def _crc8(content: bytes) -> int:
    crc = 0
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1 ^ (7 if crc & 0x80 else 0)) & 0xFF
    return crc
