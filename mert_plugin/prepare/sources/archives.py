"""Reading the members of tar and zip files, one after the other, in memory that no stated size can raise."""

import bz2
import copy
import functools
import gzip
import lzma
import math
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

from mert_plugin.prepare.sources.members import MOST_MEMBER_BYTES, TOO_LARGE, ArchiveError, Member, refusal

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
                yield Member(entry.name, 0, refusal("a link or a device inside an archive"))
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
        yield replace(member, blocks=refusal(problem)) if problem and number >= sound else member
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
