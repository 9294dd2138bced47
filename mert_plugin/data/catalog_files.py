"""The files of a catalog, and its fingerprints. They never change, so they need no locks and may lie in any store."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import file_digest, whole_file
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.stores import Store
from mert_plugin.data.catalog_header import FINGERPRINTS_FOLDER
from mert_plugin.dsp.fingerprints import MOST_PER_KEY, Fingerprint

_BLOCK_PAIRS = 256
_PAIR_BYTES = 16
_MOST_PAIRS = 1 << 22  # in one key file, which is sorted in memory
_MOST_DATA_BYTES = 1 << 30
_MOST_BLOCKS_READ = 2048  # in one request
_PARALLEL_INDEX_READS = 16


class CatalogFiles:
    """New files, and copies of remote ones, lie in `scratch`."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self._scratch, self._new = store, scratch, set[str]()

    def damaged(self, name: str) -> UserError:
        return UserError(
            f"{self.store.location / name} is missing or damaged. If another `mert prepare` has just changed the "
            "corpus, run this command again. Otherwise restore the file from a copy."
        )

    def _path(self, name: str) -> Path:
        (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
        return self._scratch / name

    def create(self, name: str) -> Path:
        """Where to write a new file. It reaches the store with `upload`."""
        self._new.add(name)
        return self._path(name)

    def local(self, name: str) -> Path:
        if (path := self._path(name)).exists():
            return path
        try:
            if isinstance(folder := self.store.location, Path):
                return (folder / name).resolve(strict=True)
            with self.store.open(name) as source, whole_file(path, sync=False) as copy:
                shutil.copyfileobj(source, copy, 1 << 24)
        except FileNotFoundError:
            raise self.damaged(name) from None
        return path

    def verified(self, name: str) -> Path:
        """As `local`, for a file that is named by its digest."""
        if file_digest(path := self.local(name)) != Path(name).stem:
            raise self.damaged(name)
        return path

    def forget(self, name: str) -> None:
        """Frees the space of a copy."""
        if name not in self._new:
            self._path(name).unlink(missing_ok=True)

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with open(self._scratch / name, "rb") as file:
                file.seek(start)
                return file.read(length)
        except FileNotFoundError:
            pass
        try:
            return self.store.read(name, start, length)
        except (FileNotFoundError, EOFError):
            raise self.damaged(name) from None

    def upload(self, names: set[str]) -> None:
        for name in sorted(names & self._new):
            self.store.write(name, self._scratch / name)


def content_number(content: str) -> int:
    """A track's `content`, which has 16 hexadecimal digits, as the number that the key files hold."""
    return int.from_bytes(bytes.fromhex(content), "big", signed=True)


def number_content(number: int) -> str:
    return number.to_bytes(8, "big", signed=True).hex()


class FingerprintIndex:
    """The fingerprints of a corpus, and an index of their keys.

    A data file holds fingerprints one after the other. A key file holds (key, track) pairs in sorted order, and then
    the first key of each block of pairs, so a search reads only the blocks that its keys fall into.
    """

    def __init__(self, files: CatalogFiles, data_files: Sequence[str], key_files: Sequence[tuple[str, int]]) -> None:
        self._files = files
        self.data_files, self.key_files = list(data_files), [(name, pairs) for name, pairs in key_files]
        self._open: Path | None = None  # the data file that new fingerprints are added to
        self._unsorted, self._first_keys = bytearray(), dict[str, np.ndarray]()

    def load(self, pointer: str) -> Fingerprint:
        name, offset, length = pointer.split(":")
        path = f"{FINGERPRINTS_FOLDER}/{name}"
        try:
            return Fingerprint.from_bytes(self._files.read(path, int(offset), int(length)))
        except ValueError:
            raise self._files.damaged(path) from None

    def add(self, content: str, stored: bytes, keys: Sequence[int]) -> str:
        """Returns what `load` takes. `search` finds the track only after `flush`."""
        if self._open is None or self._open.stat().st_size > _MOST_DATA_BYTES:
            self.data_files.append(f"{len(self.data_files):05d}-{hashlib.sha256(stored).hexdigest()[:12]}.data")
            self._open = self._files.create(f"{FINGERPRINTS_FOLDER}/{self.data_files[-1]}")
        with open(self._open, "ab") as file:
            offset = file.tell()
            file.write(stored)
        self._unsorted += np.column_stack([keys, np.full(len(keys), content_number(content))]).astype("<i8").tobytes()
        if len(self._unsorted) > _MOST_PAIRS * _PAIR_BYTES:
            self.flush()
        return f"{self.data_files[-1]}:{offset}:{len(stored)}"

    def flush(self) -> None:
        """Writes a key file. Files of about its size are merged into it, so small additions leave few files."""
        if not self._unsorted:
            return
        pairs, self._unsorted = np.frombuffer(self._unsorted, "<i8").reshape(-1, 2), bytearray()
        while self.key_files and (count := self.key_files[-1][1]) <= min(2 * len(pairs), _MOST_PAIRS - len(pairs)):
            pairs = np.concatenate([self._pairs(self.key_files.pop()[0], 0, count), pairs])
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        content = pairs.tobytes() + pairs[::_BLOCK_PAIRS, 0].tobytes()
        name = f"{hashlib.sha256(content).hexdigest()[:20]}.keys"
        self._files.create(f"{FINGERPRINTS_FOLDER}/{name}").write_bytes(content)
        self.key_files.append((name, len(pairs)))

    def search(self, queries: Sequence[Sequence[int]]) -> list[list[int]]:
        """For each list of keys, the `content_number` of a track for each stored pair that has one of the keys."""
        keys = np.concatenate([np.zeros(0, np.int64), *(np.asarray(query, np.int64) for query in queries)])
        order = np.argsort(keys)
        keys, owners = keys[order], np.repeat(np.arange(len(queries)), list(map(len, queries)))[order]
        found: list[list[int]] = [[] for _ in queries]
        for name, count in self.key_files if len(keys) else ():
            for pairs in self._blocks_with(keys, name, count):
                low, high = np.searchsorted(keys, pairs[0, 0]), np.searchsorted(keys, pairs[-1, 0], "right")
                stored = np.ascontiguousarray(pairs[:, 0])
                starts = np.searchsorted(stored, keys[low:high])
                ends = np.minimum(np.searchsorted(stored, keys[low:high], "right"), starts + MOST_PER_KEY)
                hits = np.flatnonzero(ends > starts)
                for owner, start, end in zip(owners[low + hits].tolist(), starts[hits].tolist(), ends[hits].tolist()):
                    found[owner] += pairs[start:end, 1].tolist()
        return found

    def _pairs(self, name: str, first: int, count: int) -> np.ndarray:
        content = self._files.read(f"{FINGERPRINTS_FOLDER}/{name}", first * _PAIR_BYTES, count * _PAIR_BYTES)
        return np.frombuffer(content, "<i8").reshape(-1, 2)

    def _blocks_with(self, keys: np.ndarray, name: str, count: int) -> Iterator[np.ndarray]:
        path, total = f"{FINGERPRINTS_FOLDER}/{name}", -(-count // _BLOCK_PAIRS)
        if name not in self._first_keys:
            self._first_keys[name] = np.frombuffer(self._files.read(path, count * _PAIR_BYTES, 8 * total), "<i8")
        # The pairs of a key may begin in the block before the first one that starts with it.
        before = np.searchsorted(self._first_keys[name], keys, "left") - 1
        last = np.searchsorted(self._first_keys[name], keys, "right") - 1
        blocks = np.unique(np.concatenate([before, np.minimum(before + 1, last)]).clip(0))
        if 8 * len(blocks) > total:  # then it is quicker to fetch the file once and read it through
            self._files.local(path)
            spans = [(block, _MOST_BLOCKS_READ) for block in range(0, total, _MOST_BLOCKS_READ)]
        else:
            spans = [(block, 1) for block in blocks.tolist()]

        def read(span: tuple[int, int]) -> np.ndarray:
            first = span[0] * _BLOCK_PAIRS
            return self._pairs(name, first, min(span[1] * _BLOCK_PAIRS, count - first))

        return in_threads(read, spans, _PARALLEL_INDEX_READS if spans[0][1] == 1 else 1, ahead=2)
