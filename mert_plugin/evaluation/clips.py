"""The audio that a table names: whole files, or the excerpts that its columns mark."""

import math
import re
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
from mert_plugin.evaluation.cells import is_missing, is_number, numbers
from mert_plugin.evaluation.sheets import Cell, Sheet, each, refuse, words
from mert_plugin.evaluation.suites import Task, read_suite
from mert_plugin.prepare.library import find_audio

OVERHANG_SECONDS = 0.5  # an excerpt may end this far after its file, since people round times
_BLOCK_SAMPLES = 1 << 18


class Span(NamedTuple):
    start_s: float = 0.0
    end_s: float = math.inf


WHOLE = Span()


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


# The columns that say which part of its audio file a row labels.

_ROLES = {
    **dict.fromkeys(("start", "begin", "onset", "from", "starttime", "tstart", "tmin", "t0"), "start"),
    **dict.fromkeys(("end", "stop", "finish", "to", "endtime", "tend", "tmax", "t1"), "end"),
    **dict.fromkeys(("duration", "dur", "length", "len"), "duration"),
    "offset": "offset",  # the end after an onset, and the start before a duration
}
_SECONDS_IN = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("min", "minutes"), 60.0),
    **dict.fromkeys(("sample", "samples", "frame", "frames", "index", "idx", "beat", "bar"), math.nan),
}
_FILLERS = {"time", "timestamp", "t", "in", "at", "segment", "seg", "clip", "excerpt", "chunk", "event", "audio"}
_CLOCK = re.compile(r"(?:([0-9]{1,2}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")


class _Times(NamedTuple):
    name: str
    role: str
    unit_s: float


def _columns(sheet: Sheet, free: list[str]) -> list[_Times]:
    found = []
    for name in free:
        units = [_SECONDS_IN[word] for word in words(name) if word in _SECONDS_IN]
        rest = [word for word in words(name) if word not in _SECONDS_IN and word not in _FILLERS]
        if len(rest) != 1 or rest[0] not in _ROLES:
            continue
        texts = [text for text in sheet.texts(name) if not is_missing(text)]
        if not texts or any(is_number(text) or text[0].isdigit() for text in texts):
            found.append(_Times(name, _ROLES[rest[0]], units[0] if units else 1.0))
    return found


def _seconds(cells: list[Cell], column: _Times, absent: float) -> list[float]:
    plain = [cell for cell in cells if cell.text and not _CLOCK.fullmatch(cell.text)]
    values = dict(zip(plain, (numbers(plain) * column.unit_s).tolist()))
    for cell in cells:
        if clock := _CLOCK.fullmatch(cell.text):
            values[cell] = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return [values.get(cell, absent) for cell in cells]


def read_spans(sheet: Sheet, free: list[str]) -> tuple[list[Span] | None, list[str]]:
    """Return each row's excerpt and the columns that define it. `free` lists the columns not otherwise used."""
    found = _columns(sheet, free)
    starts, ends, offsets, lengths = ([c for c in found if c.role == r] for r in ("start", "end", "offset", "duration"))
    starts, ends = (starts, ends or offsets) if starts else (offsets, ends)
    if all(is_missing(text) for column in (*starts, *ends) for text in sheet.texts(column.name)):
        return None, []
    if (
        not ends
        and not lengths
        and all(re.fullmatch(r"[0:.,]*", text) for column in starts for text in sheet.texts(column.name))
    ):
        return None, []
    used = [*starts, *(ends or lengths)]
    if len(starts) != 1 or len(used) != 2 or any(math.isnan(column.unit_s) for column in used):
        raise sheet.unclear(
            [column.name for column in used], "mark excerpts", "Give one `start` and one `end`, in seconds"
        )
    columns = [sheet.column(column.name) for column in used]
    firsts, lasts = each(lambda n: _seconds(columns[n], used[n], WHOLE[n]), (0, 1))

    def span(row: int) -> Span:
        start, end = firsts[row], lasts[row] + (0 if ends else firsts[row])
        if columns[1][row].text and not columns[0][row].text:
            raise columns[0][row].error(
                f"its {used[0].name} is empty. Fill it in, or leave its {used[1].name} empty too."
            )
        if not 0 <= start < end:
            raise columns[0][row].error(f"the excerpt runs from {start:g} to {end:g} s. Give 0 <= start < end.")
        return Span(start, end)

    return each(span, range(len(firsts))), [column.name for column in used]
