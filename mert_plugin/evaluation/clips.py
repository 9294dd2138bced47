"""Decoding the audio that a table names: whole files or excerpts, and the fingerprints of a whole suite."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.processes import usable_cores
from mert_plugin.dsp.decoding import Damage, DecodeError, decode
from mert_plugin.dsp.fingerprints import Fingerprint, FingerprintCache
from mert_plugin.evaluation.columns import Span
from mert_plugin.evaluation.sheets import Cell, Sheet, each, refuse
from mert_plugin.evaluation.suites import Task, read_suite
from mert_plugin.prepare.library import find_audio

OVERHANG_SECONDS = 0.5  # an excerpt may end this far after its file, since people round times
_BLOCK_SAMPLES = 1 << 18


def _unreadable(cell: Cell, path: Path, error: DecodeError) -> UserError:
    return cell.error(f"{path} is {error}. Fix the file, or remove its row.")


def check_opens(cell: Cell, path: Path) -> None:
    """Check that a file can be decoded, by reading only its first block."""
    try:
        if decode(path, 8000, lambda blocks: next(blocks, None)) is None:
            raise DecodeError("too short: it has no samples")
    except DecodeError as error:
        raise _unreadable(cell, path, error) from None


class DecodedAudio:
    """An audio file that is decoded once for all of its excerpts. A long one is buffered on disk."""

    def __init__(self, cell: Cell, path: Path, rate_hz: int) -> None:
        self._spool, self._rate_hz = tempfile.SpooledTemporaryFile(4 << 20), rate_hz  # noqa: SIM115
        self.damage = Damage()
        try:
            decode(path, rate_hz, self._keep, self.damage)
            self._samples = self._spool.tell() // 4
            if not self._samples:
                raise DecodeError("too short: it has no samples")
        except DecodeError as error:
            self.close()
            raise _unreadable(cell, path, error) from None

    def _keep(self, blocks: Iterator[np.ndarray]) -> None:
        for block in blocks:
            self._spool.write(block.tobytes())

    def close(self) -> None:
        self._spool.close()

    def blocks(self, cell: Cell, span: Span) -> Iterator[np.ndarray]:
        """Return an excerpt's samples in blocks. An excerpt outside the file is rejected before any are read."""
        seconds, first = self._samples / self._rate_hz, round(span.start_s * self._rate_hz)
        if first >= self._samples or seconds + OVERHANG_SECONDS < span.end_s < math.inf:
            raise cell.error(
                f"the excerpt from {span.start_s:g} to {span.end_s:g} s is not within {cell.text}, which has "
                f"{seconds:.1f} s. Give seconds. If the files are already cut, remove the columns of the start and "
                "the end, or list them under `ignore:` in the suite."
            )
        return self._read(first, max(first + 1, round(min(span.end_s, seconds) * self._rate_hz)))

    def _read(self, first: int, end: int) -> Iterator[np.ndarray]:
        for start in range(first, end, _BLOCK_SAMPLES):
            self._spool.seek(4 * start)
            yield np.frombuffer(self._spool.read(4 * min(_BLOCK_SAMPLES, end - start)), np.float32)


class SuiteClip(NamedTuple):
    """An audio file of a suite, as `mert prepare --exclude` knows it."""

    name: str  # its path
    fingerprint: Fingerprint
    file_digest: str


def _audio_cells(task: Task) -> list[Cell]:
    if task.table.is_dir():  # of class folders
        return [Cell(str(path), task.table, 0) for path in find_audio(task.table)]
    sheet = Sheet(task.table, task.targets, encoding=task.encoding)
    return [cell for cell in sheet.column(sheet.key) if cell.text]


def suite_clips(suite: Path) -> list[SuiteClip]:
    """Every file that a suite's tables name, in any split. A file counts whole, even if its rows are excerpts."""
    cells = list(dict.fromkeys(cell for own in each(_audio_cells, read_suite(suite)) for cell in own))
    by_path, cache = dict(zip(each(Cell.path, cells), cells)), FingerprintCache()

    def clip(path: Path) -> SuiteClip | UserError:
        try:
            return SuiteClip(str(path), *cache.of_file(path))
        except DecodeError as error:
            return _unreadable(by_path[path], path, error)

    results = in_threads(clip, by_path, usable_cores())
    read = list(tqdm(results, "Fingerprinting the suite", len(by_path), unit="file", delay=2, disable=None))
    refuse(result for result in read if isinstance(result, UserError))
    return [result for result in read if isinstance(result, SuiteClip)]
