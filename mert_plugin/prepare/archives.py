"""Reading the audio in tar, zip and Parquet files, member by member, in memory that no stated size can raise."""

import bz2
import copy
import functools
import gzip
import io
import itertools
import json
import lzma
import math
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import soundfile

from mert_plugin.core.errors import UserError
from mert_plugin.prepare.library import ARTIST_KEYS, AUDIO_SUFFIXES

MOST_MEMBER_BYTES = 1 << 30  # 100 minutes of uncompressed CD audio
TOO_LARGE = f"too large: the limit for a file in an archive is {MOST_MEMBER_BYTES >> 30} GiB, so extract this one"
_AUDIO_START = re.compile(
    rb"fLaC|OggS|ID3[\2-\4]|\xff[\xf2\xf3\xfa\xfb]|RIFF.{4}WAVE|FORM.{4}AIF|.{4}ftypM4A", re.DOTALL
)


def starts_as_audio(content: bytes) -> bool:
    return _AUDIO_START.match(content) is not None


class ArchiveError(Exception):
    """An archive or one of its members cannot be read. The message says why, without naming it."""


@dataclass(frozen=True)
class Member:
    """A file in an archive. Its `name` is only a label, and is never used as a path."""

    name: str
    size: int
    blocks: Callable[[], Iterable[bytes]]  # works only until the next member is requested; may raise ArchiveError
    is_audio: bool = False  # whatever its name suggests
    artist: str = ""


def _refusal(reason: str) -> Callable[[], Iterable[bytes]]:
    """The `blocks` of a member that cannot be read."""

    def refuse() -> Iterable[bytes]:
        raise ArchiveError(reason)

    return refuse


# Tar and zip.

_BLOCK_BYTES = 1 << 20
_LZMA_BLOCK_BYTES = 1 << 12  # zipfile expands a block whole, and LZMA can expand it 7,000-fold
_MOST_HEADER_BYTES = 1 << 24  # between the contents of two members of a tar
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OverflowError)
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh.1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_END, _MOST_ZIP_END_BYTES = b"PK\x05\x06", 22 + (1 << 16)


def _damaged(error: Exception) -> str:
    return f"unreadable: the archive is damaged ({error})"


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, NotImplementedError, RecursionError) as error:
        raise ArchiveError(_damaged(error)) from error
    except OSError as error:  # gzip and bz2 report damage as one without a number
        raise ArchiveError(f"unreadable: {error.strerror}" if error.errno else _damaged(error)) from error


def _blocks(open_member: Callable[[], Any], block_bytes: int = _BLOCK_BYTES) -> Iterator[bytes]:
    with _reporting_damage(), open_member() as file:
        while block := file.read(block_bytes):
            yield block


class _TarStream:
    """What tarfile reads from. tarfile would take a header of any size into memory, so headers have an allowance."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.allowance: float = _MOST_HEADER_BYTES
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowance:
            raise tarfile.ReadError(f"it has over {_MOST_HEADER_BYTES >> 20} MiB of header or padding in one place")
        self.allowance -= size
        self.last = (content := self._file.read(size)) or self.last
        return content


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """tarfile would pass over a damaged header, and over the member with it."""
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"there is no header at byte {archive.offset}") from None


def _tar_entries(file: IO[bytes], is_compressed: bool) -> Iterator[Member]:
    """Reads on past the end of a tar, since another may follow it. Links are never followed."""
    stream: Any = _TarStream(file)
    with _reporting_damage(), tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, ignore_zeros=True) as archive:
        while (entry := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # or it would keep every header in memory
            if entry.size < 0:
                raise tarfile.ReadError("a member has a negative size")
            stream.allowance = math.inf
            if entry.isfile():
                blocks = functools.partial(_blocks, functools.partial(archive.extractfile, entry))
                yield Member(entry.name, entry.size, blocks)
            elif not entry.isdir():
                yield Member(entry.name, 0, _refusal("a link or a device inside an archive"))
            if is_compressed and entry.size > MOST_MEMBER_BYTES:  # to skip it, we would have to decompress it
                raise ArchiveError(f"not read past {entry.name}, which is {TOO_LARGE}")
            stream.allowance, stream.last = _MOST_HEADER_BYTES, b""
        if stream.last != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset}")


def _sound_members(file: IO[bytes]) -> tuple[int, str]:
    """How many members of a compressed tar can be trusted, and why the others cannot. Its checksum comes last."""
    count, fault = 0, None
    try:
        for _ in _tar_entries(file, True):
            count += 1
        return count, ""
    except ArchiveError as error:
        fault = error.__cause__
    if isinstance(fault, tarfile.TarError):  # the checksum says whether the damage is older than the compression
        try:
            for _ in range(MOST_MEMBER_BYTES // _BLOCK_BYTES):
                file.read(_BLOCK_BYTES)
            return count, ""
        except (*_DAMAGE, OSError) as error:
            fault = error
    if getattr(fault, "errno", None):
        raise ArchiveError(f"unreadable: {os.strerror(fault.errno)}") from fault  # type: ignore[union-attr]
    if not isinstance(fault, Exception) or str(fault).startswith("Not a gzipped file"):  # other bytes follow the end
        return count, ""
    return max(0, count - 1) if isinstance(fault, EOFError) else 0, _damaged(fault)


def tar_members(file: IO[bytes], verifies: bool = True) -> Iterator[Member]:
    """With `verifies`, a compressed tar is read twice, so that noise is not taken for audio."""
    with _reporting_damage():
        start = file.read(10)
        file.seek(0)
    decompress = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, start)), None)
    sound, problem = _sound_members(decompress(file)) if decompress and verifies else (0, "")
    file.seek(0)
    for number, member in enumerate(_tar_entries(decompress(file) if decompress else file, decompress is not None)):
        yield replace(member, blocks=_refusal(problem)) if problem and number >= sound else member
    if problem:
        raise ArchiveError(problem)
    with _reporting_damage():
        if decompress and file.read(_BLOCK_BYTES).strip(b"\0"):  # bz2 and lzma stop at what they cannot read
            raise tarfile.ReadError("more follows the end of its compressed data")


def _bzip2_blocks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """zipfile would expand the member whole before it looks at the size."""
    raw, size, checksum = copy.copy(entry), 0, 0
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, entry.compress_size
    del raw.CRC
    for block in _blocks(lambda: bz2.BZ2File(archive.open(raw))):
        size, checksum = size + len(block), zlib.crc32(block, checksum)
        if size > entry.file_size:
            break
        yield block
    if (size, checksum) != (entry.file_size, entry.CRC):
        raise ArchiveError(_damaged(ValueError("the member does not have its stated size and checksum")))


def _zip_blocks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    if entry.flag_bits & 1:
        raise ArchiveError("unreadable: it needs a password")
    if entry.compress_type not in _ZIP_METHODS:
        method = zipfile.compressor_names.get(entry.compress_type, "unknown")  # type: ignore[attr-defined]
        raise ArchiveError(f"unreadable: Python does not read its compression ({method}); extract the zip")
    if entry.compress_type == zipfile.ZIP_BZIP2:
        return _bzip2_blocks(archive, entry)
    block_bytes = _LZMA_BLOCK_BYTES if entry.compress_type == zipfile.ZIP_LZMA else _BLOCK_BYTES
    return _blocks(functools.partial(archive.open, entry), block_bytes)  # zipfile stops at the stated size


def _is_last_part(file: IO[bytes]) -> bool:
    """Of a split zip, whose end record gives the number of the part."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_ZIP_END_BYTES))
    _, found, record = file.read().rpartition(_ZIP_END)
    return bool(found) and record[:2] not in (b"\0\0", b"\xff\xff")


def zip_members(file: IO[bytes]) -> Iterator[Member]:
    with _reporting_damage():
        if _is_last_part(file):
            raise ArchiveError("unreadable: it is one part of a split zip; join them with `zip -s 0`, or extract it")
        with zipfile.ZipFile(file) as archive:
            entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
            for entry in entries:
                if not entry.filename.endswith("/"):
                    yield Member(entry.filename, entry.file_size, functools.partial(_zip_blocks, archive, entry))
        file.seek(0)
        if entries and entries[0].header_offset and file.read(4) == b"PK\x03\x04":
            raise ArchiveError("unreadable in part: it is several zips in one file, and only the last was read")


# Parquet, as Hugging Face's `datasets` writes it.

_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")
_NO_AUDIO = "unreadable: its row holds no audio, or only the path of a file"
_SMALL_BYTES, _MOST_EXPANSION = 1 << 27, 20  # no music compresses that well
_CONTAINERS = {"Value", "List", "LargeList", "Sequence"}  # types of `datasets` that do not say what their bytes are


def parquet_members(file: IO[bytes]) -> Iterator[Member]:
    """One member for each audio file in a row. Only the columns of the audio and of the artist are read."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError('The source holds Parquet files, which need pyarrow: pip install ".[parquet]"') from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if not (columns := _audio_columns(table)):
            raise ArchiveError("a table without a column of audio")
        artists = [name for name in table.schema_arrow.names if name.lower() in ARTIST_KEYS][:1]
        first_row = 0
        for number in range(table.num_row_groups):
            if rows := table.metadata.row_group(number).num_rows:
                yield from _row_group(table, number, first_row, columns, artists)
            first_row += rows
    except (pyarrow.ArrowException, ValueError) as error:
        raise ArchiveError(f"unreadable: the table is damaged ({error})") from None
    except OSError as error:
        raise ArchiveError(f"unreadable: {error.strerror or error}") from error


def _fields(kind: Any) -> list[Any]:
    """Of a struct; or the one field of a list."""
    return [kind.field(number) for number in range(kind.num_fields)]


def _is_cell(kind: Any) -> bool:
    names = {field.name for field in _fields(kind)}
    return "bytes" in names or {"array", "sampling_rate"} <= names


def _is_binary(kind: Any) -> bool:
    return "binary" in str(kind) and not kind.num_fields


def _holds(kind: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return is_wanted(kind) or any(_holds(field.type, is_wanted) for field in _fields(kind))


def _audio_columns(table: Any) -> list[str]:
    features = {}
    with suppress(ValueError, KeyError, TypeError):
        features = dict(json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"])

    def holds_audio(column: Any) -> bool:
        if _holds(column.type, _is_cell):
            declared = set(re.findall(r'"_type": "(\w+)"', json.dumps(features.get(column.name))))
            return not declared or not declared.isdisjoint(("Audio", "Video")) or declared <= _CONTAINERS
        if not _holds(column.type, _is_binary):
            return False
        if "audio" in column.name.lower() or f".{column.name.lower()}" in AUDIO_SUFFIXES:
            return True
        rows = table.iter_batches(batch_size=1, columns=[column.name], use_threads=False)
        contents = (content for row in rows for content, _ in _files(row.column(0)[0]) if content)
        return any(map(starts_as_audio, itertools.islice(contents, 16)))

    return [column.name for column in table.schema_arrow if holds_audio(column)]


def _row_group(table: Any, number: int, first_row: int, columns: list[str], artists: list[str]) -> Iterator[Member]:
    group = table.metadata.row_group(number)
    every = map(group.column, range(group.num_columns))
    chunks = [
        chunk for chunk in every if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns + artists)
    ]
    size, stored = (
        sum(getattr(chunk, f"total_{kind}_size") for chunk in chunks) for kind in ("uncompressed", "compressed")
    )
    # pyarrow expands a page whole, and a page may hold the whole group. These sizes are known without expanding it.
    if size > max(_SMALL_BYTES, _MOST_EXPANSION * stored) or size > MOST_MEMBER_BYTES * len(columns) * group.num_rows:
        reason = f"too large: these rows expand from {stored:,} to {size:,} bytes; extract their audio"
        yield Member(f"{first_row:06d} to {first_row + group.num_rows - 1:06d}", 0, _refusal(reason), is_audio=True)
        return
    batches = table.iter_batches(batch_size=1, row_groups=[number], columns=columns + artists, use_threads=False)
    for row, batch in enumerate(batches, start=first_row):
        artist = batch.column(artists[0])[0].as_py() if artists else None
        for column in columns:
            files = list(_files(batch.column(column)[0])) or [(None, "")]
            for place, (content, path) in enumerate(files):
                name = path or f"{row:06d}"
                if len(columns) > 1 or len(files) > 1:  # the files of a row have one stem, and so one split
                    name = f"{row:06d}.{column}" + f"-{place}" * (len(files) > 1)
                is_audio = not (content or b"").startswith(_IMAGE_STARTS)
                blocks = _refusal(_NO_AUDIO) if content is None else functools.partial(list, [content])
                yield Member(name, len(content or b""), blocks, is_audio, str(artist or ""))


def _files(cell: Any) -> Iterator[tuple[bytes | None, str]]:
    """The bytes of each audio file in a cell, at any depth, and its name if the table gives one."""
    if not (_holds(cell.type, _is_cell) or _holds(cell.type, _is_binary)):
        return
    if not cell.is_valid or _is_binary(cell.type):
        yield cell.as_py(), ""
    elif not _is_cell(cell.type):
        for part in cell.values() if hasattr(cell, "keys") and callable(cell.values) else cell.values:
            yield from _files(part)
    elif "bytes" in cell and cell["bytes"].type.num_fields:  # a list of cells, stored as a cell of lists
        yield from _files(cell["bytes"])
    else:
        content = cell["bytes"].as_py() if "bytes" in cell else None
        path = str(cell["path"].as_py() or "") if "path" in cell else ""
        yield content if isinstance(content, bytes) else _wav(cell), path


def _wav(cell: Any) -> bytes | None:
    """From decoded samples: one list, or a list of channels or of frames."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, OverflowError, soundfile.SoundFileError):
        values = cell["array"].values
        if values.type.num_fields:
            samples = values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
            if set(values.value_lengths().unique().to_pylist()) != {samples.shape[1]}:
                return None
            samples = samples.T if samples.shape[0] < samples.shape[1] else samples
        else:
            samples = values.to_numpy(zero_copy_only=False)
        if samples.dtype.kind == "i":  # the type may be wider than the samples
            peak = np.abs(samples, dtype=np.float64).max()
            samples = samples / next((full for full in (2**15, 2**23) if peak <= full), 2**31)
        samples = samples.astype(np.float32)
        soundfile.write(wav := io.BytesIO(), samples, round(cell["sampling_rate"].as_py()), "FLOAT", format="WAV")
        return wav.getvalue()
    return None
